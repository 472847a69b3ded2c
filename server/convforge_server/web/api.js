// Requests to the server's public API, with the token. It travels only in a header.
// The window hears `answered` after each success, and `unauthorized` after a 401.

class ApiError extends Error {
  /** Takes the server's problem details. The status is 0 if the server was not reached. */
  constructor({ status = 0, code, detail = "The server cannot be reached.", errors = [] } = {}) {
    super(detail);
    Object.assign(this, { status, code, errors });
  }

  /** Whether the same request may well work in a moment. */
  get passing() {
    return this.status === 0 || this.code === "database_unavailable" || !this.code;
  }
}

export const token = {
  get: () => sessionStorage.getItem("token") ?? localStorage.getItem("token"),
  set: (secret, lasting) => (lasting ? localStorage : sessionStorage).setItem("token", secret),
  forget: () => [sessionStorage, localStorage].forEach((storage) => storage.removeItem("token")),
};

/** `crypto.randomUUID` is missing over plain HTTP. */
export const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** A tag for paths and links that escapes each value: path`jobs/${id}`. */
export const path = (raw, ...values) => String.raw({ raw }, ...values.map(encodeURIComponent));

/** An array repeats its name, and an empty value is left out. */
export function withQuery(route, query) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().flatMap((value) => (value == null || value === "" ? [] : [[name, value]])),
  );
  return pairs.length ? `${route}?${new URLSearchParams(pairs)}` : route;
}

export async function request(route, { headers, ...options } = {}) {
  const sent = fetch(route, { ...options, headers: { ...authorization(), ...headers } });
  const response = await orUnreachable(sent);
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  dispatchEvent(new Event("answered"));
  return response;
}

export const get = (route, signal) => json(route, { signal });
export const remove = (route) => request(route, { method: "DELETE" });

export function post(route, body, headers) {
  if (body instanceof Blob) return json(route, { method: "POST", body });
  headers = { "Content-Type": "application/json", ...headers };
  return json(route, { method: "POST", body: JSON.stringify(body), headers });
}

/** Every item of a paged list. */
export async function all(route, signal, after) {
  const { data, has_more } = await get(withQuery(route, { after, limit: 1000 }), signal);
  return has_more ? [...data, ...(await all(route, signal, data.at(-1).id))] : data;
}

/** Like `post`, but `fetch` cannot tell how much it has sent. */
export function upload(route, form, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open("POST", route);
    xhr.responseType = "json";
    for (const header of Object.entries(authorization())) xhr.setRequestHeader(...header);
    xhr.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    xhr.onload = () =>
      xhr.status < 300 ? resolve(xhr.response) : reject(refusal(xhr.status, xhr.response));
    xhr.onerror = () =>
      reject(new ApiError({ detail: "The upload broke off, or a file could not be read." }));
    xhr.onabort = () => reject(signal.reason);
    signal.onabort = () => xhr.abort();
    xhr.send(form);
  });
}

export async function download(route, fileName) {
  const href = URL.createObjectURL(await orUnreachable((await request(route)).blob()));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A network failure is a bare `TypeError`, like any bug. */
export const orUnreachable = (promise) =>
  promise.catch((error) => Promise.reject(error instanceof TypeError ? new ApiError() : error));

const json = async (route, options) => orUnreachable((await request(route, options)).json());
const authorization = () => (token.get() ? { Authorization: `Bearer ${token.get()}` } : {});

function refusal(status, problem) {
  const error = new ApiError({ status, detail: `The server answered ${status}.`, ...problem });
  if (status === 401) dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  return error;
}
