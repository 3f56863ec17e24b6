// The list of the clients that are nearest their quota, with how old and how complete it is.

import { fill, find } from "./dom.js";
import { duration, plural, whole } from "./format.js";
import { hold, keyed, showTexts, sync } from "./list.js";
import { showSample } from "./lookup.js";

/**
 * @param {?Fleet} fleet The last answer, if there has been one.
 * @param {?string} problem Why there is no newer one.
 * @param {number} now
 */
export function showNearest(fleet, problem, now) {
  const list = find("#nearest");
  const rows = keyed(fleet?.nearest ?? [], (row) => [row.domain, row.descriptor, row.limit]);
  sync(list, "#client-row", rows, showNearQuota, hold(list));
  showTexts(find("#nearest-warnings"), warnings(fleet?.quotas, problem));
  fill(document, {
    "#nearest-age": fleet && !fleet.quotas.problem ? `Read from the ledger ${duration(now - fleet.quotas.as_of_ms)} ago` : null,
    "#nearest-empty": list.childElementCount > 0 ? null : whyEmpty(fleet),
    "#nearest-scope": fleet && scope(fleet),
  });
}

/**
 * @param {Quotas | undefined} quotas
 * @param {?string} problem
 */
function warnings(quotas, problem) {
  const lines = [];
  if (problem) lines.push(`The list could not be renewed. ${problem}`);
  if (quotas?.problem) lines.push(`The ledger is unavailable: ${quotas.problem}`);
  if (quotas?.has_gaps) lines.push("The ledger has a gap in this period, so these figures may be too low.");
  if (quotas?.is_partial) lines.push("Only a part of the ledger was read. headgate ledger --min-percent reads all of it.");
  return lines;
}

/** @param {?Fleet} fleet */
function whyEmpty(fleet) {
  if (!fleet) return "Reading the ledger…";
  return fleet.quotas.problem ? null : "No client has used a limited quota in this period.";
}

/** @param {Fleet} fleet */
function scope({ nearest, quotas: { rows, spent } }) {
  if (rows <= nearest.length) return null;
  const listed = `The nearest ${nearest.length} of ${plural(rows, "quota")}, with ${whole.format(spent)} at 100% or more.`;
  return `${listed} headgate ledger --min-percent lists them all.`;
}

/**
 * @param {HTMLElement} row
 * @param {NearQuota} client
 */
function showNearQuota(row, { domain, descriptor, limit, used, size }) {
  const share = used / Math.max(1, size);
  showSample(row, { domain, descriptor, is_cut: false });
  fill(row, {
    ".calls": `${Math.floor(100 * share)}%`,
    ".path": `${whole.format(used)} of ${whole.format(size)} ${limit}`,
  });
  row.className = used >= size ? "refused" : "allowed";
  row.style.setProperty("--share", String(Math.min(1, share)));
}
