// Classifies dropped, chosen or pasted images with a job's model.

import { path, post } from "../api.js";
import { h, update } from "../dom.js";
import { count, imageShape, percent } from "../format.js";
import { multipart } from "../multipart.js";
import { dropzone } from "./dropzone.js";
import { bar, card, clipped, notice, progress } from "./layout.js";

const MAX_IMAGES = 100;
const LIKELIEST = 3;

export function classifier(job, signal) {
  const answers = h(".answers", { role: "status" });
  let latest;

  async function take(found) {
    latest = found;
    update(answers, progress("Classifying"));
    const shown = await classify(job, found).catch((error) => notice("error", error.message));
    if (latest !== found) return;
    answers.replaceChildren();
    update(answers, shown);
  }

  function paste({ clipboardData: { files } }) {
    if (files.length) take([...files].map((file) => ({ name: file.name, file })));
  }
  addEventListener("paste", paste, { signal });
  const hint = `Or paste one. It is made ${imageShape(job.image)}, like the training images.`;
  const zone = dropzone({ title: "Drop an image to classify it", hint }, take);
  return card("Try the model", null, h(".trial", zone, answers));
}

async function classify(job, found) {
  const files = await found;
  if (!files.length || files.length > MAX_IMAGES) {
    const advice = "For more, use convforge predict.";
    throw new Error(`Give 1 to ${MAX_IMAGES} images, not ${count(files.length)}. ${advice}`);
  }
  const { data } = await post(path`jobs/${job.id}/predict?skip_unreadable=true`, multipart(files));
  return data.map((prediction, index) => answer(prediction, files[index].file));
}

function answer({ file: name, probabilities, error }, file) {
  if (error) return notice("error", h("bdi", name), `: ${error}`);
  const likeliest = Object.entries(probabilities).sort(([, one], [, other]) => other - one);
  const line = ([label, share]) =>
    h("li", clipped(label), bar(share), h("span", percent(share, 1)));
  const lines = h("ol", likeliest.slice(0, LIKELIEST).map(line));
  return h(".answer", preview(file), h("div", h("small.muted", clipped(name)), lines));
}

/** The server reads formats that a browser cannot show, such as HEIC. */
function preview(file) {
  const image = h("img.picture", { src: URL.createObjectURL(file), alt: "" });
  image.onload = () => URL.revokeObjectURL(image.src);
  image.onerror = () => {
    URL.revokeObjectURL(image.src);
    image.replaceWith(h(".picture.missing", "No preview"));
  };
  return image;
}
