// The controls for a job's spec, made from the server's schema, presets, datasets and workers.

import { all, get, path } from "../api.js";
import { h } from "../dom.js";
import { counted, imageShape, literal, words } from "../format.js";
import { blockFields, flatten, nest, parse, specFields } from "../spec.js";
import { invalid, labelled, select } from "./form.js";

const FIRST = ["epochs", "batch_size", "optimizer.learning_rate", "seed", "name"];
const SPECIAL = ["dataset", "model", "type"];
const SCALED = ["epochs", "batch_size", "optimizer.learning_rate", "augment.shift"];
const OWN_BLOCKS = "own blocks";
export const BOTH = "both";

/**
 * The query may give any field, or `like`, a job to copy. A sweep's controls have a `prefix`, as
 * the server's refusals do, and go `without` some fields.
 */
export async function jobFields(query, signal, { prefix = "", without = [], both = false } = {}) {
  const [openapi, presets, datasets, workers, like] = await Promise.all([
    get("openapi.json", signal),
    all("models", signal),
    all("datasets", signal),
    get("workers", signal),
    query.has("like") && get(path`jobs/${query.get("like")}`, signal),
  ]);
  const given = { ...(like && flatten(like.spec)), ...Object.fromEntries(query) };
  const fields = specFields(openapi).filter(({ name }) => !without.includes(name));
  const plain = fields.filter(({ name }) => !SPECIAL.includes(name));
  const inputs = new Map(plain.map((field) => [field, control(field, prefix, given[field.name])]));
  const shown = (field) =>
    labelled(words(field.name), inputs.get(field), field.description?.replaceAll("`", ""));

  const dataset = select(`${prefix}dataset`, datasetOptions(datasets), given.dataset);
  const device = select(`${prefix}type`, deviceOptions(workers, both), given.type);
  const model = modelControls(presets, prefix, given.model, (recipe) => {
    for (const [{ name, type }, input] of inputs) {
      if (input.options) input.options[0].text = name in recipe ? `auto (${recipe[name]})` : "auto";
      else input.placeholder = recipe[name] ?? (type === "string" ? "none" : "auto");
    }
  });
  const first = FIRST.flatMap((name) => plain.filter((field) => field.name === name));
  const element = h(
    "section.card.stack",
    h(
      ".fields.three",
      labelled("Dataset", dataset),
      model.choice,
      labelled("Device", device, workers.gpu_unusable),
    ),
    model.blocks,
    h(
      ".fields",
      first.map((field) => labelled(words(field.name), inputs.get(field))),
    ),
    h(
      "details",
      { open: Boolean(like || given.parent) },
      h("summary", "More settings"),
      h(".fields", plain.filter((field) => !first.includes(field)).map(shown)),
    ),
    h(
      "small.muted",
      "Whatever you leave empty or on auto follows the model's recipe, or suits the dataset.",
    ),
  );

  function read() {
    const typed = [...inputs].filter(([, input]) => input.value.trim());
    const values = typed.map(([field, input]) => [field.name, parse(field, input.value.trim())]);
    const special = { dataset: dataset.value, type: device.value || undefined };
    return { ...nest(Object.fromEntries(values)), ...special, model: model.read() };
  }
  /** With a block's settings, where the job has blocks of its own. */
  function variable() {
    const choices = presets.map(({ id }) => id);
    const top = fields.map((field) => (field.name === "model" ? { ...field, choices } : field));
    return [...top, ...model.fields()];
  }
  return { element, read, variable };
}

function control({ name, choices, type }, prefix, value) {
  if (!choices) {
    const inputmode = type === "number" && "decimal";
    return h("input", { name: prefix + name, value, inputmode, autocomplete: "off" });
  }
  const options = choices.map((choice) => [choice, literal(choice)]);
  return select(prefix + name, [["", "auto"], ...options], value);
}

function datasetOptions(datasets) {
  const ready = datasets.filter(({ status }) => status === "ready");
  const about = (each) => `${each.name} (${counted(each.examples, "image")}, ${imageShape(each)})`;
  return ready
    .toSorted((one, other) => rank(one) - rank(other))
    .map((each) => [each.id, about(each)]);
}

/** Uploads come first, newest first; then the built-in datasets, smallest first. */
const rank = (dataset) => (dataset.built_in ? dataset.examples * dataset.height : 0);

function deviceOptions({ gpu_unusable }, both) {
  const options = [
    ["", `auto (${gpu_unusable ? "CPU" : "GPU"})`],
    ["gpu", "GPU"],
    ["cpu", "CPU"],
  ];
  return both ? [...options, [BOTH, "Both, side by side"]] : options;
}

function modelControls(presets, prefix, given, onRecipe) {
  const name = `${prefix}model`;
  const options = [
    ["", "auto"],
    ...presets.map(({ id }) => [id, id]),
    [OWN_BLOCKS, "Your own blocks…"],
  ];
  const menu = select(name, options, Array.isArray(given) ? OWN_BLOCKS : given);
  const text = h("textarea", { name, rows: 6, spellcheck: "false" });
  const about = h("span");
  const blocks = labelled(
    "Blocks",
    text,
    "JSON. The classifier is added from the dataset's classes.",
  );
  const write = (list) =>
    (text.value = `[\n${list.map((each) => `  ${literal(each)}`).join(",\n")}\n]`);
  write(Array.isArray(given) ? given : presets[0].blocks);

  menu.onchange = () => {
    const preset = presets.find(({ id }) => id === menu.value);
    if (preset) write(preset.blocks);
    blocks.hidden = menu.value !== OWN_BLOCKS;
    about.textContent = menu.value
      ? (preset?.description ?? "")
      : "A network that suits the dataset.";
    const recipe = flatten(preset?.recipe ?? {});
    // The server fits these to the dataset, for a network with norm.
    if (preset?.blocks.some(({ norm }) => norm)) SCALED.forEach((field) => delete recipe[field]);
    onRecipe(recipe);
  };
  menu.onchange();

  function read() {
    try {
      return menu.value === OWN_BLOCKS ? JSON.parse(text.value) : menu.value || undefined;
    } catch (error) {
      throw invalid(name, error.message);
    }
  }
  function fields() {
    try {
      return blockFields(read());
    } catch {
      return []; // not blocks, or not yet
    }
  }
  return { choice: labelled("Model", menu, about), blocks, read, fields };
}
