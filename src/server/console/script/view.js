// What the reader has chosen to see. It is kept in the address, so that a reload or a shared link shows the same.

/**
 * @typedef {object} View
 * @property {string} filter
 * @property {?{domain: string, path: string}} charted The rule in the large chart, or null for all traffic.
 * @property {?Question} lookup The client that is looked up. It never holds a secret value.
 */

/** @returns {View} */
export function currentView() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const domain = fields.get("domain");
  const path = fields.get("rule");
  const lookupDomain = fields.get("in");
  const descriptor = fields.get("lookup");
  return {
    filter: fields.get("filter") ?? "",
    charted: domain !== null && path !== null ? { domain, path } : null,
    lookup: lookupDomain !== null && descriptor !== null ? { domain: lookupDomain, descriptor } : null,
  };
}

/** @param {Partial<View>} change */
export function changeView(change) {
  const { filter, charted, lookup } = { ...currentView(), ...change };
  const fields = new URLSearchParams();
  if (filter) fields.set("filter", filter);
  if (charted) {
    fields.set("domain", charted.domain);
    fields.set("rule", charted.path);
  }
  if (lookup) {
    fields.set("lookup", lookup.descriptor);
    fields.set("in", lookup.domain);
  }
  const address = new URL(location.href);
  address.hash = fields.toString();
  if (address.href !== location.href) history.replaceState(null, "", address);
}
