// How full each pool is.

import { fill, find } from "./dom.js";
import { keyed, sync } from "./list.js";

/** @param {Pool[]} pools */
export function showPools(pools) {
  find("#pools-panel").hidden = pools.length === 0;
  sync(find("#pools"), "#pool-row", keyed(pools, (pool) => [pool.domain, pool.name]), (row, { domain, name, level }) => {
    fill(row, { ".domain": domain, ".path": name, ".level": `${Math.round(100 * level)}% full` });
    row.style.setProperty("--share", String(level));
  });
}
