// The JSON that the server sends. state.rs, rules.rs, fleet.rs and lookup.rs write it.

interface Counts {
  allowed: number;
  refused: number;
  shadowed: number;
  failed?: number;
}

interface Rule extends Counts {
  domain: string;
  path: string;
  origin: string;
  limits: string[];
  flags: string[];
}

interface Explanation {
  domain: string;
  descriptor: string;
  steps: { entry: string; rule: string | null; by: string | null; origin: string | null }[];
  matched: boolean;
  limits: string[];
  flags: string[];
  cause: string | null;
}

/** A descriptor that a client sent. Unless it is cut, its text can be looked up as it is. */
interface Sample {
  id: string;
  domain: string;
  descriptor: string;
  is_cut: boolean;
}

type RefusalCause = "limit" | "shadow" | "block" | "failure_policy";

interface RefusedClient extends Sample {
  rule: string;
  causes: Partial<Record<RefusalCause, number>>;
  calls: number;
  /** Only the fleet's refusals have a time. Their `rule` is the limit that refused last, if one did. */
  last_ms?: number;
}

interface NearQuota {
  domain: string;
  descriptor: string;
  limit: string;
  used: number;
  size: number;
}

/** How the last look at the ledgers went. */
interface Quotas {
  as_of_ms: number;
  /** How many rows were read, and how many of those have used all of their size. */
  rows: number;
  spent: number;
  is_partial: boolean;
  has_gaps: boolean;
  problem: string | null;
}

interface Fleet {
  has_history: boolean;
  refused_clients: RefusedClient[];
  refused_problem: string | null;
  nearest: NearQuota[];
  quotas: Quotas;
}

interface Top {
  rules: { rule: string; hits: number; clients: { client: string; hits: number; cut: boolean }[] }[];
}

interface Pool {
  domain: string;
  name: string;
  /** From 0 for empty to 1 for full. */
  level: number;
}

/** The files that did not load under --isolate-domains, and the domains that they name. */
interface HeldBack {
  files: string[];
  with_old_rules: string[];
  without_rules: string[];
}

interface Miss extends Sample {
  seen_ms: number;
  explanation: Explanation;
}

interface Load {
  source: string;
  generation: number;
  digest: string;
  loaded_ms: number | null;
  error: string | null;
  warnings: string[];
  warning_count: number;
}

interface Store {
  kind: string;
  on_failure: string;
  /** The domains that have another failure policy, by policy. */
  other_policies: Record<string, string[]>;
  counters: number;
  max_counters: number;
  error: string | null;
  degraded: number;
  primaries: { address: string; up: boolean; error: string | null }[];
}

interface State {
  version: string;
  now_ms: number;
  started_ms: number;
  draining: boolean;
  shadow_mode: boolean;
  has_fleet_data: boolean;
  has_ledger: boolean;
  load: Load;
  domains: string[];
  held_back: HeldBack | null;
  pools: Pool[];
  store: Store;
  totals: Counts;
  rule_count: number;
  rules: Rule[];
  refused_clients: RefusedClient[];
  misses: Miss[];
}

interface Question {
  domain: string;
  descriptor: string;
}

/** What a plan, a record or a grant can change in a limit. */
interface Sizes {
  size: number;
  requests_per_window: number;
  unlimited: boolean;
  weight: number;
  size_source: "rule" | "plan" | "client" | "grant" | "request";
  overage: number;
  unlimited_overage: boolean;
}

interface LaterSizes extends Sizes {
  from_ms: number;
}

/** `Limit` in limiter.proto, and what lookup.rs adds while the store answers. */
interface Limit extends Sizes {
  name: string;
  algorithm: string;
  window_seconds: number;
  used: number;
  remaining: number;
  reset_ms: number;
  shadow: boolean;
  locked: boolean;
  credit: number;
  overage_source: "rule" | "plan" | "client";
  hit_cost?: number;
  has_room?: boolean;
  after_size_until?: LaterSizes;
  after_overage_until?: LaterSizes;
  after_grants?: LaterSizes;
}

/** The parts of `Client` in clients.proto that the page shows. */
interface ClientRecord {
  billing_day?: number;
  period_start?: string;
  grants?: { id: string; limit: string; hits: number; until: string; revoked?: boolean }[];
}

/** `WhyResponse` in limiter.proto, and what lookup.rs adds. */
interface Lookup {
  now_ms: number;
  next_call: "allowed" | "shadowed" | "refused" | "denied" | "unknown";
  explanation: Explanation;
  limits: Limit[];
  records: ClientRecord[];
  /** Why no limits are listed, if that is known. */
  cause: string;
  /** A secret value seems to be an ID. `client` and `whole_client` then hold the ID of that ID. */
  may_be_id: boolean;
  /** That is why no limits are listed. */
  needs_value: boolean;
  /** `client`, which has IDs for secret values, with no long value cut short. */
  whole_client: string;
  degraded: boolean;
  client: string;
  plan: string;
  blocked: boolean;
  blocked_until: string;
  note: string;
  open_reservations: number;
  has_history: boolean;
  refusals: { client: string; cause: RefusalCause; limit: string; last: string; count: number }[];
  incomplete_until: string;
}

/** What a request gave: its JSON, or a sentence that says what went wrong. */
type Answer<T> = { body: T } | { problem: string };
