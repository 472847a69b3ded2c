// A job's spec as flat fields with dotted names, such as `optimizer.learning_rate`.

// No leading zeros, so that "0,01" in a list is refused rather than read as 0 and 1.
const NUMBER = /^[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?$/i;

/** The fields that the server's OpenAPI document gives a job, so that the page lists none. */
export function specFields(openapi) {
  const resolve = ({ $ref, ...rest }) => ({
    ...($ref && openapi.components.schemas[$ref.split("/").at(-1)]),
    ...rest,
  });
  const walk = (schema, prefix) =>
    Object.entries(schema.properties).flatMap(([name, property]) => {
      const options = (property.anyOf ?? [property]).filter(({ type }) => type !== "null");
      const field = { ...property, ...resolve(options[0]), name: prefix + name };
      if (field.properties) return walk(field, `${field.name}.`);
      const only = "const" in field ? [field.const] : null;
      return {
        ...field,
        choices: field.enum ?? only ?? (field.type === "boolean" && [true, false]),
      };
    });
  const body = openapi.paths["/jobs"].post.requestBody.content["application/json"];
  return walk(resolve(body.schema), "");
}

/** Such as `model.0.filters`, each with the type of the value that it has now. */
export const blockFields = (blocks) =>
  blocks.flatMap(({ type, ...settings }, index) =>
    Object.entries(settings).map(([name, value]) => ({
      name: `model.${index}.${name}`,
      type: typeof value,
      choices: typeof value === "boolean" && [true, false],
    })),
  );

export function flatten(spec, prefix = "") {
  const entries = Object.entries(spec).flatMap(([name, value]) =>
    value?.constructor === Object
      ? Object.entries(flatten(value, `${prefix}${name}.`))
      : [[prefix + name, value]],
  );
  return Object.fromEntries(entries);
}

export function nest(fields) {
  const spec = {};
  for (const [name, value] of Object.entries(fields)) {
    const steps = name.split(".");
    const last = steps.pop();
    steps.reduce((group, step) => (group[step] ??= {}), spec)[last] = value;
  }
  return spec;
}

/** What was typed, as the field's type. Anything else stays text, for the server to refuse. */
export function parse(field, text) {
  if (field.choices) return field.choices.find((choice) => String(choice) === text) ?? text;
  const numeric = ["integer", "number"].includes(field.type) && NUMBER.test(text);
  return numeric ? Number(text) : text;
}

export function modelName({ model }) {
  if (typeof model === "string") return model;
  return model.length ? `${model.length}-block` : "linear";
}

/** A sweep's runs all have its name, so they go by their ids. */
export const jobName = (job) => (!job.sweep && job.spec.name) || job.id;

export const isActive = ({ status }) => ["queued", "running", "paused"].includes(status);

export function blockInWords({ type, ...rest }) {
  const settings = Object.entries(rest).filter(([, value]) => value);
  const each = settings.map(([name, value]) => (value === true ? name : `${name} ${value}`));
  return [type, each.join(", ")];
}

export const runsEnded = ({ progress }) =>
  progress.succeeded + progress.failed + progress.cancelled;
