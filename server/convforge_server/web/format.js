// Numbers and times as people read them. A missing value is a dash.

const orDash = (format) => (value, option) => (value == null ? "–" : format(value, option));
const DATE = new Intl.DateTimeFormat("en", { dateStyle: "medium" });

export const count = orDash((value) => value.toLocaleString("en"));
export const percent = orDash((share, digits = 2) => `${(share * 100).toFixed(digits)}%`);
export const decimal = orDash((value) => value.toFixed(4));
export const short = (value) => String(Number(value.toPrecision(4)));
export const interval = orDash(([low, high]) => `${(low * 100).toFixed(2)} – ${percent(high)}`);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const duration = orDash((seconds) => {
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.1 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
});

export const timeLeft = (seconds) =>
  seconds == null ? null : `${seconds < 120 ? `${Math.ceil(seconds)} s` : duration(seconds)} left`;

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 3);
  return `${Number((size / 1000 ** power).toFixed(1))} ${["B", "kB", "MB", "GB"][power]}`;
}

export const ago = orDash((time) => {
  const minutes = Math.floor((Date.now() - new Date(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h ago` : DATE.format(new Date(time));
});

export const imageShape = ({ height, width, channels }) =>
  height ? `${width} × ${height} ${channels === 1 ? "grey" : "colour"}` : "–";

/** A value of a job's spec, as one would type it. */
export const literal = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export const words = (name) => name.replace(/[._]/g, " ").replace(/^./, (at) => at.toUpperCase());
