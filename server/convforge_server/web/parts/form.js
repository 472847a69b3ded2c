// Labelled controls, and a form that shows each refusal beside the field that it names.

import { randomKey } from "../api.js";
import { h, update } from "../dom.js";
import { notice } from "./layout.js";

let controls = 0;

export function labelled(label, control, hint) {
  control.id = `control-${++controls}`;
  control.setAttribute("aria-describedby", `${control.id}-about`);
  const about = h("div", { id: `${control.id}-about` }, h("small.fault"), h("small.muted", hint));
  return h(".field", h("label", { for: control.id }, label), control, about);
}

/** Each option is a value and its label. One that is `chosen` but unknown, such as a dataset that
 * has gone, stays for the server to refuse, so that no other takes its place. */
export function select(name, options, chosen) {
  const option = ([value, label]) =>
    h("option", { value: String(value), selected: String(value) === String(chosen ?? "") }, label);
  const known = chosen == null || options.some(([value]) => String(value) === String(chosen));
  return h("select", { name }, options.map(option), !known && option([chosen, chosen]));
}

/** Like the server's own refusal of a field. */
export const invalid = (field, message) =>
  Object.assign(new Error(message), { errors: [{ field, message }] });

/** `send` gets headers under which it is safe to send again after a lost answer. */
export function form(verb, send, ...fields) {
  const [problem, button] = [h(".stack"), h("button.primary", verb)];
  const element = h("form.stack", fields, problem, h(".actions", button));
  let key = randomKey();
  element.oninput = () => (key = randomKey());
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    for (const control of element.elements) mark(control, null);
    update(problem);
    try {
      await send((part = "") => ({ "Idempotency-Key": key + part }));
    } catch (error) {
      const placed = (error.errors ?? []).toReversed().map((each) => place(element, each));
      if (!placed.length || placed.includes(false)) update(problem, notice("error", error.message));
    } finally {
      button.ariaBusy = null;
    }
  };
  return element;
}

/** Marks the control with the longest name that begins the field's path. */
function place(element, { field, message }) {
  const within = ({ name }) => name && `${field}.`.startsWith(`${name}.`);
  const usable = [...element.elements].filter((each) => within(each) && !each.closest("[hidden]"));
  const control = usable.sort((one, other) => one.name.length - other.name.length).at(-1);
  if (!control) return false;
  mark(control, control.name === field ? message : `${field}: ${message}`);
  control.closest("details")?.setAttribute("open", "");
  control.focus();
  return true;
}

function mark(control, message) {
  control.ariaInvalid = message && "true";
  const fault = control.closest(".field")?.querySelector(".fault");
  if (fault) fault.textContent = message;
}
