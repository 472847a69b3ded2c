// Starts a job, or the same job on a CPU and a GPU.

import { path, post, withQuery } from "../api.js";
import { form } from "../parts/form.js";
import { BOTH, jobFields } from "../parts/job-fields.js";
import { heading } from "../parts/layout.js";

export default async function newJob({ root, signal, query }) {
  root.append(heading("New job"));
  const fields = await jobFields(query, signal, { both: true });

  async function send(once) {
    const spec = fields.read();
    const both = spec.type === BOTH;
    // The CPU's job settles the defaults, since a GPU's could take it hours.
    const job = await post("jobs", both ? { ...spec, type: "cpu" } : spec, once());
    const twin = both && (await post("jobs", { ...job.spec, type: "gpu" }, once("-gpu")));
    location.hash = twin
      ? withQuery("#/jobs/compare", { job: [job.id, twin.id] })
      : path`#/jobs/${job.id}`;
  }
  root.append(form("Start training", send, fields.element));
}
