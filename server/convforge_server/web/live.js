// Keeps a page current, by polls and event streams, through outages.
//
// A browser has six connections to a host for all of its tabs. So a page opens one stream at most,
// and a hidden tab holds none.

import { orUnreachable, request } from "./api.js";

const RETRY_MS = 1000;

/** Calls `step` at once and then at intervals, until it returns false or the page is left. */
export async function poll(signal, milliseconds, step) {
  while (true) {
    await visible(signal);
    try {
      if ((await step()) === false) return;
      await pause(milliseconds);
    } catch (error) {
      if (!error.passing) throw error;
      document.getElementById("outage").hidden = false;
      await pause(RETRY_MS);
    }
  }
}

/** Passes each batch of a stream's events to `take`, for as long as `wanted()`. */
export function follow(route, signal, wanted, take) {
  let lastId;
  return poll(signal, RETRY_MS, async () => {
    if (!wanted()) return false;
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    try {
      const headers = lastId ? { "Last-Event-ID": lastId } : {};
      const either = AbortSignal.any([signal, hidden.signal]);
      const response = await request(route, { headers, signal: either });
      for await (const events of batches(response)) {
        await take(events);
        lastId = events.at(-1).id;
      }
    } catch (error) {
      if (!hidden.signal.aborted) throw error;
    } finally {
      hidden.abort();
    }
    return wanted();
  });
}

/** A function that runs `work` before the next paint, however often it is called until then. */
export function oncePerFrame(work) {
  let frame;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => work());
  };
}

/** `EventSource` cannot send a token. The server's events have one line a field. */
async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await orUnreachable(reader.read());
    if (done) return;
    const blocks = (unfinished + value).split("\n\n");
    unfinished = blocks.pop();
    const events = blocks
      .map((block) => block.split("\n").map((line) => line.split(/: (.*)/s)))
      .map((fields) => Object.fromEntries(fields))
      .filter((event) => event.data)
      .map(({ id, event, data }) => ({ id, kind: event, data: JSON.parse(data) }));
    if (events.length) yield events;
  }
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function visible(signal) {
  if (document.hidden) {
    await new Promise((resolve) =>
      document.addEventListener("visibilitychange", resolve, { once: true }),
    );
  }
  signal.throwIfAborted();
}
