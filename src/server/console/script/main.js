// The console's entry point. It polls api/state, and hands the answer to the module of each panel.

import { find, findInput, setStatus, setText } from "./dom.js";
import { showFleet } from "./fleet.js";
import { duration, moment } from "./format.js";
import { showHeaviest } from "./heaviest.js";
import { showLoad } from "./load.js";
import { followLookupInAddress, refreshLookup, suggestDomains } from "./lookup.js";
import { showMisses } from "./misses.js";
import { showPools } from "./pools.js";
import { recordRates } from "./rates.js";
import { POLL_MS, request } from "./request.js";
import { showRules } from "./rules.js";
import { showStore } from "./store.js";
import { showTraffic } from "./traffic.js";
import { changeView, currentView } from "./view.js";

/** The filter is sent once typing has paused for this long. */
const TYPING_PAUSE_MS = 150;

/** @type {?Date} */
let lastAnswered = null;
/** The number of the poll that is due or under way. The answer to any other is dropped. */
let currentPoll = 0;
let timer = 0;

/**
 * @param {State} state
 * @param {string} filter
 */
function show(state, filter) {
  lastAnswered = new Date();
  recordRates(state);
  setText(find("#replica"), `${location.host} · v${state.version} · up ${duration(state.now_ms - state.started_ms)}`);
  find("#draining").hidden = !state.draining;
  find("#shadow-mode").hidden = !state.shadow_mode;
  showLoad(state);
  showTraffic(state);
  showStore(state.store);
  showRules(state, filter);
  showHeaviest();
  showPools(state.pools);
  showFleet(state);
  showMisses(state);
  suggestDomains(state.domains);
  refreshLookup();
}

/** @param {?string} problem */
function showConnection(problem) {
  const since = lastAnswered ? ` The figures below are from ${moment(lastAnswered)}.` : "";
  setStatus(find("#connection"), problem ? "Unreachable" : "Live", problem ? "bad" : "good");
  setText(find("#offline-detail"), problem && `${problem}${since} Still trying.`);
  find("#offline").hidden = !problem;
  document.body.classList.toggle("stale", problem !== null);
  document.title = `${problem ? "Unreachable · " : ""}Headgate console`;
}

/**
 * Replaces any poll that is due or under way.
 * @param {number} delay
 */
function schedule(delay) {
  currentPoll += 1;
  clearTimeout(timer);
  if (document.hidden) setStatus(find("#connection"), "Paused", "idle");
  else timer = setTimeout(poll, delay);
}

async function poll() {
  const thisPoll = currentPoll;
  const began = performance.now();
  const filter = findInput("#filter").value.trim();
  if (filter !== currentView().filter) changeView({ filter });
  /** @type {Answer<State>} */
  const answer = await request(`api/state?${new URLSearchParams({ filter })}`);
  if (thisPoll !== currentPoll) return;
  schedule(Math.max(0, began + POLL_MS - performance.now()));
  if ("body" in answer) show(answer.body, filter);
  showConnection("problem" in answer ? answer.problem : null);
}

function followAddress() {
  findInput("#filter").value = currentView().filter;
  followLookupInAddress();
  schedule(0);
}

document.addEventListener("visibilitychange", () => schedule(0));
find("#filter").addEventListener("input", () => schedule(TYPING_PAUSE_MS));
addEventListener("hashchange", followAddress);
followAddress();
