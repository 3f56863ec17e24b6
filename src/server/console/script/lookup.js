// The lookup of one client. Its answer is asked for again with every poll, so it follows the rules and the counters.

import { showCard } from "./card.js";
import { fill, find, findInput, setText } from "./dom.js";
import { readSpelledOut, shorten, spellOutHidden } from "./format.js";
import { keyed, sync } from "./list.js";
import { post } from "./request.js";
import { changeView, currentView } from "./view.js";

/** @type {?Question} */
let question = null;
let isAsking = false;

/**
 * Fills a row with a client's domain and descriptor, and makes its button look that client up.
 * @param {HTMLElement} row
 * @param {Omit<Sample, "id">} sample
 */
export function showSample(row, { domain, descriptor, is_cut }) {
  const shown = shorten(is_cut ? `${descriptor}…` : descriptor);
  fill(row, { ".domain": domain, ".descriptor": shown });
  find(".cut", row).hidden = !is_cut;
  const button = find("button", row);
  button.hidden = is_cut;
  button.setAttribute("aria-label", spellOutHidden(`Look up ${shown}`));
  button.onclick = () => {
    // The server has already replaced a sample's secret values.
    changeView({ lookup: { domain, descriptor } });
    followLookupInAddress();
    find("#lookup-result").focus({ preventScroll: true });
    find("#lookup").scrollIntoView();
  };
}

/** @param {string[]} domains */
export function suggestDomains(domains) {
  sync(find("#domains"), "#option", keyed(domains), setText);
}

export function refreshLookup() {
  if (!isAsking) void ask();
}

export function followLookupInAddress() {
  const { lookup } = currentView();
  findInput("#lookup-domain").value = lookup?.domain ?? "";
  findInput("#lookup-descriptor").value = spellOutHidden(lookup?.descriptor ?? "");
  changeQuestion(lookup);
}

/** @param {?Question} next */
function changeQuestion(next) {
  question = next;
  find("#lookup-result").hidden = !next;
  find("#lookup-close").hidden = !next;
  find("#lookup-result").setAttribute("aria-busy", "true");
  find("#earlier").removeAttribute("open");
  if (!next) find("#lookup-answer").hidden = true;
  void ask();
}

async function ask() {
  const asked = question;
  if (!asked) return;
  isAsking = true;
  /** @type {Answer<Lookup>} */
  const answer = await post("api/lookup", asked);
  if (asked !== question) return;
  isAsking = false;
  find("#lookup-result").removeAttribute("aria-busy");
  find("#lookup-answer").hidden = "problem" in answer;
  fill(document, { "#lookup-problem": "problem" in answer ? answer.problem : null });
  if ("problem" in answer) return;
  const lookup = answer.body;
  showCard(lookup.may_be_id ? namedAsAsked(lookup, asked) : lookup);
  keepInAddress(lookup, asked);
}

/**
 * The server takes an ID for a secret value and hides it behind a second ID, which names nobody.
 * @param {Lookup} lookup
 * @param {Question} asked
 * @returns {Lookup}
 */
function namedAsAsked(lookup, { descriptor }) {
  return { ...lookup, client: descriptor, explanation: { ...lookup.explanation, steps: [] } };
}

/**
 * What was typed may be secret, so the address gets only text that the server itself shows.
 * @param {Lookup} lookup
 * @param {Question} asked
 */
function keepInAddress({ may_be_id, whole_client, refusals }, asked) {
  if (!may_be_id) {
    changeView({ lookup: { domain: asked.domain, descriptor: whole_client } });
  } else if (refusals.some((group) => group.client === asked.descriptor)) {
    changeView({ lookup: asked });
  }
}

find("#lookup-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const descriptor = readSpelledOut(findInput("#lookup-descriptor").value);
  const typed = { domain: findInput("#lookup-domain").value, descriptor };
  const { lookup } = currentView();
  if (lookup?.domain !== typed.domain || lookup.descriptor !== descriptor) changeView({ lookup: null });
  changeQuestion(typed);
});

find("#lookup-close").addEventListener("click", () => {
  changeView({ lookup: null });
  followLookupInAddress();
  find("#lookup-domain").focus();
});
