// Shows the page that the address names. A page is a module whose default export fills `root`,
// and keeps it current until `signal` says that the user has left.

import { get, token } from "./api.js";
import { h, update } from "./dom.js";
import { poll } from "./live.js";
import { empty } from "./parts/layout.js";

const PAGES = [
  [/^jobs$/, "jobs"],
  [/^jobs\/new$/, "new-job"],
  [/^jobs\/compare$/, "compare"],
  [/^jobs\/([^/]+)$/, "job"],
  [/^sweeps$/, "sweeps"],
  [/^sweeps\/new$/, "new-sweep"],
  [/^sweeps\/([^/]+)$/, "sweep"],
  [/^datasets$/, "datasets"],
  [/^datasets\/([^/]+)$/, "dataset"],
];

const main = document.querySelector("main");
let visit = new AbortController();
let me = null;

function begin() {
  const first = !main.querySelector(".page");
  visit.abort();
  visit = new AbortController();

  const root = h(".page");
  main.replaceChildren(root);
  if (!first) main.focus({ preventScroll: true });
  return { root, signal: visit.signal };
}

async function navigate() {
  const { root, signal } = begin();
  const [route, query] = (location.hash.slice(2) || "jobs").split(/\?(.*)/s);
  const [pattern, name] = PAGES.find(([each]) => each.test(route)) ?? [];
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${route.split("/")[0]}` ? "page" : null;
  }
  try {
    if (!name) throw Object.assign(new Error("No page has this address."), { status: 404 });
    const [page] = await Promise.all([import(`./pages/${name}.js`), me ?? identify(signal)]);
    signal.throwIfAborted();
    const id = decodeURIComponent(route.match(pattern)[1] ?? "");
    await page.default({ root, signal, id, me, query: new URLSearchParams(query) });
  } catch (error) {
    if (!signal.aborted) showFailure(error);
  }
}

function identify(signal) {
  return poll(signal, 0, async () => {
    me = await get("me", signal);
    const signOut = () => (token.forget(), location.reload());
    update(
      document.getElementById("account"),
      token.get() && [
        h("bdi.muted.clip", me.user),
        h("button.quiet", { onclick: signOut }, "Sign out"),
      ],
    );
    return false;
  });
}

function showFailure(error) {
  if (!("status" in error)) console.error(error);
  const title = error.status === 404 ? "Not found" : "This page could not be shown";
  document.title = `${title} · convforge`;
  const way =
    error.status === 404
      ? h("a.button", { href: "#/jobs" }, "Go to the jobs")
      : h("button", { onclick: () => location.reload() }, "Try again");
  begin().root.append(empty(title, error.message, way));
}

async function askForToken({ detail: refusal }) {
  const { root } = begin();
  me = null;
  token.forget();
  update(document.getElementById("account"));
  const page = await import("./pages/sign-in.js");
  page.default({ root, refused: refusal.code === "invalid_token", onToken: navigate });
}

addEventListener("answered", () => (document.getElementById("outage").hidden = true));
addEventListener("hashchange", navigate);
addEventListener("unauthorized", askForToken);
// A file dropped beside a drop zone would replace the page.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
document.getElementById("skip").onclick = () => main.focus();
navigate();
