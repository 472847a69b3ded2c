// Takes files by drag and drop or from a picker, and gives them on as `{name, file}`.
// A name holds the file's folders. What is hidden within a folder is left out.

import { h } from "../dom.js";

/** `take` gets a promise, since walking a large folder takes a while and can fail. */
export function dropzone({ title, hint, folders }, take) {
  function picker(label, webkitdirectory) {
    const input = h("input", { type: "file", multiple: true, hidden: true, webkitdirectory });
    input.onchange = () => {
      const files = [...input.files].map((file) => ({
        name: file.webkitRelativePath || file.name,
        file,
      }));
      input.value = ""; // so that the same files can be chosen again
      take(Promise.resolve(files.filter(({ name }) => !name.includes("/."))));
    };
    return [input, h("button", { type: "button", onclick: () => input.click() }, label)];
  }

  const pickers = [picker("Choose files"), folders && picker("Choose a folder", true)];
  const zone = h(".dropzone", h("strong", title), h("p.muted", hint), h(".actions", pickers));
  zone.ondragover = () => zone.classList.add("over");
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = ({ dataTransfer }) => {
    zone.classList.remove("over");
    const items = [...dataTransfer.items].filter((item) => item.kind === "file");
    if (items.length) take(Promise.all(items.map(dropped)).then((found) => found.flat()));
  };
  return zone;
}

/** A picture dragged from another page has no entry on a disk. */
function dropped(item) {
  const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
  return entry?.isDirectory ? walk(entry) : [{ name: file.name, file }];
}

async function walk(entry) {
  if (entry.isFile) {
    return [{ name: entry.fullPath.slice(1), file: await new Promise(entry.file.bind(entry)) }];
  }
  const reader = entry.createReader();
  const children = [];
  while (true) {
    const batch = await new Promise(reader.readEntries.bind(reader));
    if (!batch.length) break;
    children.push(...batch.filter(({ name }) => !name.startsWith(".")));
  }
  children.sort((one, other) => (one.name < other.name ? -1 : 1));
  return (await Promise.all(children.map(walk))).flat();
}
