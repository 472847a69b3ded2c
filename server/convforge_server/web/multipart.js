// A form's body as one Blob, whose files are read in turn as it is sent. Given a `FormData`,
// Chromium opens every file at once, and hangs on a folder of more than a process may open.

import { randomKey } from "./api.js";

/** Each file is a `{name, file}`. */
export function multipart(files, fields = {}) {
  const boundary = randomKey();
  const start = (names) => `--${boundary}\r\nContent-Disposition: form-data; ${names}\r\n\r\n`;
  const escaped = (name) => name.replace(/["\r\n]/g, encodeURIComponent);
  const parts = [
    Object.entries(fields).map(([name, value]) => [start(`name="${name}"`), value, "\r\n"]),
    files.map(({ name, file }) => [
      start(`name="files"; filename="${escaped(name)}"`),
      file,
      "\r\n",
    ]),
    `--${boundary}--\r\n`,
  ];
  return new Blob(parts.flat(2), { type: `multipart/form-data; boundary=${boundary}` });
}
