// Buttons that ask the server for something, and say so when it refuses.

import { remove } from "../api.js";
import { h } from "../dom.js";

const TOAST_MS = 10_000;
const busy = new WeakSet();

/** It ignores clicks while `work` runs, but is not disabled, which would drop the focus. */
export function action(label, work, kind = "") {
  async function onclick({ currentTarget: button }) {
    if (busy.has(button)) return;
    busy.add(button);
    button.ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      if (error.name !== "AbortError" && error.status !== 401) toast(error.message);
    } finally {
      busy.delete(button);
      button.ariaBusy = null;
    }
  }
  return h(`button${kind}`, { type: "button", "data-key": label, onclick }, label);
}

/** Asks first, and afterwards shows the list that `route` was in, unless the user has left. */
export function deletion(route, question, consequence) {
  async function work() {
    if (!(await confirmed(question, consequence, "Delete"))) return;
    const here = location.hash;
    await remove(route);
    if (location.hash === here) location.replace(`#/${route.split("/")[0]}`);
  }
  return action("Delete", work, ".danger");
}

export function confirmed(question, consequence, verb) {
  const choices = [h("button", "Keep it"), h("button.danger", { value: "yes" }, verb)];
  const dialog = h(
    "dialog",
    { "aria-label": question },
    h("h2", question),
    h("p.muted", consequence),
    h("form.actions", { method: "dialog" }, choices),
  );
  document.querySelector("main").append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}

function toast(message) {
  const shown = h("p.notice.error", message);
  document.getElementById("toasts").replaceChildren(shown);
  setTimeout(() => shown.remove(), TOAST_MS);
}
