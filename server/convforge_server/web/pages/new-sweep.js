// Starts a sweep: a job, the fields to vary, and the seeds.

import { path, post } from "../api.js";
import { h, update } from "../dom.js";
import { counted } from "../format.js";
import { form, invalid, labelled } from "../parts/form.js";
import { jobFields } from "../parts/job-fields.js";
import { card, heading } from "../parts/layout.js";
import { parse } from "../spec.js";

const listed = (text) =>
  text
    .split(",")
    .map((each) => each.trim())
    .filter(Boolean);

export default async function newSweep({ root, signal, query }) {
  root.append(heading("New sweep"));
  const job = await jobFields(query, signal, { prefix: "job.", without: ["seed", "name"] });
  const name = h("input", { name: "name", autocomplete: "off" });
  const seeds = h("input", { name: "seeds", value: 10, autocomplete: "off" });
  const [rows, total] = [h(".stack"), h("span.muted", { role: "status" })];
  const axes = new Set();

  function readSeeds() {
    const numbers = listed(seeds.value).map((text) => parse({ type: "integer" }, text));
    return seeds.value.includes(",") ? numbers : numbers[0];
  }

  function tally() {
    const settings = [...axes].reduce((product, axis) => product * (axis.read()[1].length || 1), 1);
    const each = Array.isArray(readSeeds()) ? readSeeds().length : readSeeds();
    const sum = `${counted(settings, "setting")} × ${counted(each ?? 0, "seed")}`;
    total.textContent = Number.isInteger(each) ? `${sum} = ${counted(settings * each, "run")}` : "";
  }

  function vary(field) {
    const axis = gridAxis(job.variable, field, () => {
      axes.delete(axis);
      add.focus();
      add.dispatchEvent(new Event("input", { bubbles: true }));
    });
    axes.add(axis);
    rows.append(axis.element);
    return axis.element;
  }

  async function send(once) {
    const grid = {};
    for (const [field, values] of [...axes].map((axis) => axis.read())) {
      if (field in grid) throw invalid(`grid.${field}`, "This field is varied twice.");
      if (values.length) grid[field] = values;
    }
    const body = {
      job: job.read(),
      grid,
      seeds: readSeeds(),
      name: name.value.trim() || undefined,
    };
    location.hash = path`#/sweeps/${(await post("sweeps", body, once())).id}`;
  }

  const onclick = () => vary("batch_size").querySelector("select").focus();
  const add = h("button", { type: "button", onclick }, "Vary another field");
  const about = h(
    ".fields.three",
    labelled("Seeds", seeds, "How many, or a list such as 1, 5, 9."),
    labelled("Name", name),
  );
  const grid = card("What to vary", total, h(".stack", rows, h(".actions", add), about));
  grid.oninput = tally;
  job.element.onchange = () => axes.forEach((axis) => axis.offer());
  vary("optimizer.learning_rate");
  tally();
  root.append(form("Start the sweep", send, job.element, grid));
}

function gridAxis(variable, chosen, onRemove) {
  const [menu, values] = [h("select"), h("input", { autocomplete: "off" })];
  let fields = [];
  const field = () => fields.find(({ name }) => name === menu.value);

  /** The blocks may have changed. The chosen field stays, for the server to judge. */
  function offer() {
    const offered = [...variable(), ...(fields.length ? [field()] : [])];
    fields = [...new Map(offered.map((each) => [each.name, each])).values()];
    const option = ({ name }) => h("option", { "data-key": name }, name);
    update(menu, fields.map(option));
  }
  offer();
  menu.value = chosen;
  menu.oninput = () => {
    values.name = `grid.${menu.value}`;
    values.placeholder = field().choices
      ? field().choices.join(", ")
      : "Values, with commas between";
  };
  menu.oninput();
  const onclick = () => (element.remove(), onRemove());
  const remove = h("button.quiet", { type: "button", onclick }, "Remove");
  const element = h(".axis", labelled("Field", menu), labelled("Values", values), remove);
  const read = () => [menu.value, listed(values.value).map((text) => parse(field(), text))];
  return { element, read, offer };
}
