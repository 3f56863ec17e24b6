// The clients that ask most of the rule that is charted.

import { fill, find } from "./dom.js";
import { figure } from "./format.js";
import { hold, keyed, sync } from "./list.js";
import { showSample } from "./lookup.js";
import { ruleKey } from "./rates.js";
import { post } from "./request.js";
import { currentView } from "./view.js";

const COUNT = 20;

/** @type {?{key: string, isAsking: boolean}} The rule that the list is of. */
let listed = null;

/** Asks for the list again, and empties it meanwhile if another rule has been chosen. */
export function showHeaviest() {
  const { charted } = currentView();
  fill(document, { "#heaviest-rule": charted && `${charted.domain} › ${charted.path}` });
  if (!charted) {
    listed = null;
    showInstead("Choose a rule under “Rules in force” to see who asks most of it.");
    return;
  }
  if (listed?.key !== ruleKey(charted)) {
    listed = { key: ruleKey(charted), isAsking: false };
    showInstead("Waiting for the server.");
  }
  if (!listed.isAsking) void ask(charted, listed);
}

/**
 * @param {{domain: string, path: string}} rule
 * @param {NonNullable<typeof listed>} asked
 */
async function ask({ domain, path }, asked) {
  asked.isAsking = true;
  /** @type {Answer<Top>} */
  const answer = await post("api/top", { domain, rule: path, count: COUNT });
  asked.isAsking = false;
  if (asked !== listed) return;
  if ("problem" in answer) {
    showInstead(answer.problem);
    return;
  }
  // The answer also has the rules with a limit whose name is this path.
  const top = answer.body.rules.find(({ rule }) => rule === path);
  if (top?.clients.length) showClients(domain, top);
  else showInstead("This rule has had no calls on this replica lately.");
}

/**
 * @param {string} domain
 * @param {Top["rules"][number]} top
 */
function showClients(domain, top) {
  const list = find("#heaviest");
  /** @type {(row: HTMLElement, client: typeof top.clients[number]) => void} */
  const showClient = (row, { client, hits, cut }) => {
    const share = Math.min(1, hits / Math.max(1, top.hits));
    showSample(row, { domain, descriptor: client, is_cut: cut });
    fill(row, { ".calls": figure(hits), ".path": `${Math.round(100 * share)}% of the rule’s hits` });
    row.style.setProperty("--share", String(share));
  };
  sync(list, "#client-row", keyed(top.clients, ({ client }) => client), showClient, hold(list));
  fill(document, { "#heaviest-empty": null });
}

/** @param {string} text */
function showInstead(text) {
  find("#heaviest").replaceChildren();
  hold(find("#heaviest"), true);
  fill(document, { "#heaviest-empty": text });
}
