// The confusion matrix: a table of counts for a few classes, a map for many.
// A cell's shade is its share of its true class, boosted so that rare mistakes still show.

import { h } from "../dom.js";
import { count, counted } from "../format.js";
import { clipped, table } from "./layout.js";

const MAX_TABLE_CLASSES = 20;
const MAP_PIXELS = 300; // with more classes, cells are blended rather than dropped
const LEGEND = "Rows are true classes, and columns the model's answers.";
const [RIGHT, WRONG] = [
  [59, 111, 224],
  [226, 88, 62],
]; // legible in either theme

export function confusion(report) {
  if (report.classes.length <= MAX_TABLE_CLASSES) return grid(report);
  const columns = [
    ["True class", (each) => clipped(each.label)],
    ["Taken for", (each) => clipped(each.predicted)],
    ["Images", (each) => count(each.count), ".number"],
  ];
  const mixUps = report.mix_ups.length > 0 && table("Commonest mix-ups", columns, report.mix_ups);
  return h(".mapped", report.confusion && map(report), h(".capped", mixUps));
}

const shade = ({ confusion: counts, per_class }, row, column) =>
  Math.sqrt(counts[row][column] / (per_class[row].examples || 1));

const inWords = ({ confusion: counts, classes }, row, column) =>
  `${counted(counts[row][column], "image")} of ${classes[row]} taken for ${classes[column]}`;

function grid(report) {
  const { classes } = report;
  const cell = (row) => (images, column) => {
    const colour = `rgb(${(row === column ? RIGHT : WRONG).join(" ")} / ${0.62 * shade(report, row, column)})`;
    const title = inWords(report, row, column);
    return h(images ? "td" : "td.none", { title, style: { background: colour } }, count(images));
  };
  const upright = classes.some((name) => name.length > 3) ? ".upright" : "";
  const titles = classes.map((name) => h(`th${upright}`, { scope: "col" }, clipped(name)));
  const rows = report.confusion.map((counts, row) =>
    h("tr", h("th", { scope: "row" }, clipped(classes[row])), counts.map(cell(row))),
  );
  const caption = h("caption.muted", LEGEND);
  return h(
    ".scroll",
    h("table.matrix", caption, h("thead", h("tr", h("td"), titles)), h("tbody", rows)),
  );
}

function map(report) {
  const side = report.classes.length;
  const pixels = new ImageData(side, side);
  report.confusion.forEach((counts, row) =>
    counts.forEach((images, column) => {
      if (!images) return;
      const colour = [...(row === column ? RIGHT : WRONG), 255 * shade(report, row, column)];
      pixels.data.set(colour, 4 * (row * side + column));
    }),
  );

  const canvas = h(side > MAP_PIXELS ? "canvas" : "canvas.coarse", {
    width: side,
    height: side,
    role: "img",
    "aria-label": LEGEND,
  });
  const caption = h("figcaption.muted", LEGEND);
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const at = (offset) =>
      Math.min(Math.max(Math.floor((offset / canvas.clientWidth) * side), 0), side - 1);
    caption.textContent = inWords(report, at(offsetY), at(offsetX));
  };
  return h("figure", canvas, caption);
}
