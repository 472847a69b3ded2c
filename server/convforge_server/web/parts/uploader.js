// The card that sends files to become a dataset. There is one, so an upload outlives a visit.

import { get, path, upload } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, counted } from "../format.js";
import { multipart } from "../multipart.js";
import { dropzone } from "./dropzone.js";
import { labelled } from "./form.js";
import { notice, progress } from "./layout.js";

const name = h("input", { name: "name", placeholder: "The folder's or file's", maxlength: 200 });
const size = h("input", { name: "size", placeholder: "auto" });
const state = h(".stack", { role: "status" });
const controls = h(
  "fieldset.upload",
  dropzone(
    {
      title: "Drop a dataset here",
      hint: "A folder for each class, a zip or tar archive, images with a table, or arrays.",
      folders: true,
    },
    take,
  ),
  h(
    ".stack",
    labelled("Name", name),
    labelled("Image size", size, "A side such as 64, or 48x64x3. Set these before you drop."),
  ),
);

export const uploader = h("section.card.stack", controls, state);

async function take(found) {
  if (controls.disabled) return;
  controls.disabled = true;
  onbeforeunload = (event) => event.preventDefault();
  try {
    const advice = "Listing the files. If there are thousands, a zip of them is much quicker.";
    update(state, progress("Listing the files"), h("p.muted", advice));
    const route = path`#/datasets/${(await send(await found)).id}`;
    name.value = size.value = "";
    const stayed = uploader.isConnected;
    update(state, !stayed && notice("good", h("a", { href: route }, "Your upload"), " arrived."));
    if (stayed) location.hash = route;
  } catch (error) {
    update(state, error.name !== "AbortError" && notice("error", error.message));
  } finally {
    controls.disabled = false;
    onbeforeunload = null;
  }
}

async function send(files) {
  if (!files.length) throw new Error("There are no files to upload. Hidden ones are ignored.");
  const total = files.reduce((sum, { file }) => sum + file.size, 0);
  await checkRoom(files.length, total);
  const form = multipart(files, { name: name.value.trim(), size: size.value.trim() });
  const stop = new AbortController();
  const show = (sent, of) =>
    update(
      state,
      progress("Sending", sent / of),
      h(
        ".card-head",
        h("span.muted", `Sending ${counted(files.length, "file")}: ${bytes(sent)} of ${bytes(of)}`),
        h("button", { onclick: () => stop.abort() }, "Stop"),
      ),
    );
  show(0, total);
  return upload("datasets", form, show, stop.signal);
}

/** A browser may not read a refusal that comes while it is still sending. */
async function checkRoom(files, total) {
  const [limits, me] = await Promise.all([get("limits"), get("me")]);
  if (files > limits.files) {
    throw new Error(
      `An upload may hold ${count(limits.files)} files, and this has ${count(files)}.`,
    );
  }
  const room = Math.min(limits.upload_bytes, Math.max(limits.stored_bytes - me.stored_bytes, 0));
  if (total > room) {
    throw new Error(`You may upload ${bytes(room)} at most, and this is ${bytes(total)}.`);
  }
}
