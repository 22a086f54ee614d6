// Keeps the page in step with both services.

import { refreshJobs } from "./jobs.js";
import { refreshModels } from "./models.js";

async function poll(refresh, everyMs) {
  if (!document.hidden) await refresh();
  setTimeout(poll, everyMs, refresh, everyMs);
}

poll(refreshModels, 2000);
poll(refreshJobs, 1000);
