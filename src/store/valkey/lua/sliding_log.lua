
-- Stored: a list, oldest first. An entry is its time (7 bytes), the hits of all earlier entries
-- modulo 2^50 (7) and its own hits (5), little-endian.
--
-- Entries are read only when needed, into c[index], from 0. Those from c.first up to c.length are
-- live; the list holds c.stored of them, and those from c.unchanged on are to be written.
do
  local WRAP, MAX_ENTRY_HITS, SLACK = 2 ^ 50, 2 ^ 32, 128
  local meter = {}
  meters[3] = meter

  -- An index is sent as text, since Lua 5.4 could write it with a decimal point.
  local function text(index)
    return string.format('%d', index)
  end

  local function entry(c, index)
    local found = c[index]
    if not found then
      local position = index == 0 and '0' or index == c.stored - 1 and '-1' or text(index)
      local value = call('LINDEX', keys[c.position], position)
      if not value or #value ~= 19 then unusable[c.position], value = FOUND_DAMAGED, string.rep('\0', 19) end
      local at, before, hits = unpack_bytes('<I7I7I5', value)
      found = { at = at, before = before, hits = hits }
      c[index] = found
    end
    return found
  end

  -- The first live entry that is `beyond`, or c.length. It gallops, since that is usually near the front.
  local function search(c, beyond)
    local low, high, step = c.first, c.first, 1
    while high < c.length and not beyond(entry(c, high)) do
      low, high, step = high + 1, high + step, step * 2
    end
    if high > c.length then high = c.length end
    while low < high do
      local middle = (low + high - (low + high) % 2) / 2
      if beyond(entry(c, middle)) then high = middle else low = middle + 1 end
    end
    return low
  end

  local function hits_since(c, total)
    local last = entry(c, c.length - 1)
    return (last.before + last.hits - total) % WRAP
  end

  local function changed_from(c, index)
    if index < c.unchanged then c.unchanged = index end
    c.used = c.first < c.length and hits_since(c, entry(c, c.first).before) or 0
  end

  function meter.open(_, l, position)
    local length, oldest = redis.pcall('LLEN', keys[position]), now - l.window
    if type(length) == 'table' then
      if string.find(length.err, 'WRONGTYPE') then return end
      error(length.err, 0)
    end
    local c = {
      position = position, used = 0, first = 0, length = length, stored = length, unchanged = length, limit = false,
    }
    if length > 0 then
      c.first = search(c, function(e) return e.at > oldest end)
      changed_from(c, length)
    end
    return not unusable[position] and c
  end

  function meter.take(c, l, hits)
    local last = c.first < c.length and entry(c, c.length - 1)
    if last and last.at >= now then
      last.hits = math.min(last.hits + hits, MAX_ENTRY_HITS)
    else
      if c.length - c.first >= l.capacity + SLACK then c.first = c.first + 1 end
      local before = last and (last.before + last.hits) % WRAP or 0
      c[c.length] = { at = now, before = before, hits = math.min(hits, MAX_ENTRY_HITS) }
      c.length = c.length + 1
    end
    changed_from(c, c.length - 1)
  end

  function meter.refund(c, _, hits)
    local keep = saturating_sub(c.used, hits)
    if keep == 0 then
      c.length = c.first
      return changed_from(c, c.length)
    end
    local base = entry(c, c.first).before
    if entry(c, c.length - 1).hits <= hits then
      c.length = search(c, function(e) return (e.before - base) % WRAP >= keep end)
    end
    local last = entry(c, c.length - 1)
    last.hits = keep - (last.before - base) % WRAP
    changed_from(c, c.length - 1)
  end

  function meter.undo(c, _, hits, taken_at)
    -- Every entry that will move is read first. Those from `kept` up to `later` are removed.
    local later = c.length
    while later > c.first and entry(c, later - 1).at > taken_at do later = later - 1 end
    local kept, left = later, hits
    while kept > c.first and entry(c, kept - 1).hits <= left do
      kept, left = kept - 1, left - c[kept - 1].hits
    end
    local changed = kept
    if kept > c.first and left > 0 then
      changed, c[kept - 1].hits, left = kept - 1, c[kept - 1].hits - left, 0
    end
    if left == hits then return end
    for index = later, c.length - 1 do
      c[index].before = (c[index].before - (hits - left)) % WRAP
      c[kept + index - later] = c[index]
    end
    c.length = c.length - (later - kept)
    changed_from(c, changed)
  end

  function meter.clear(c, l)
    meter.refund(c, l, c.used)
  end

  local function reset(c, l, room)
    if room < 0 then return l.window end
    if c.used <= room then return 0 end
    local last_to_expire = c.length - 1
    if room > 0 then
      last_to_expire = search(c, function(e) return hits_since(c, e.before + e.hits) <= room end)
    end
    return entry(c, last_to_expire).at + l.window - now
  end

  -- Adds the reading of the call's check at `index`, as src/store/evaluate.rs would work it out: whether it is over
  -- (byte), and what was used before and after it, its reset and its wait (doubles).
  function meter.report(checks, index, before, is_charged)
    local check = checks[index]
    local c, l, action, hits, over = check.counter, check.limit, check.action, check.hits, check.over
    local needed = math.max(check.wanted - (is_charged and check.start or before), hits)
    local room, wait = 0, 0
    if action <= NEVER then
      if action == STOP_INCREMENT and not is_charged then over = before > l.ceiling end
      if over then room = l.capacity - (is_charged and hits or needed) end
      -- A repeat of the call also needs room for its earlier hits that were left uncharged.
      local all = needed
      for earlier = 1, index - 1 do
        local other = checks[earlier]
        local is_left_out = other.over and other.action >= IF_ALLOWED and other.role == ENFORCED
        if other.counter == c and is_left_out then all = all + other.hits end
      end
      if c.used + all > l.ceiling then wait = reset(c, l, l.capacity - all) end
    end
    check.reading = pack('<Bddd', over and 1 or 0, before, c.used, reset(c, l, room))
    check.needed, check.after, check.wait, check.place = needed, c.used, wait, #log_readings + 1
    -- One quota with room lets a call pass, so its wait must allow for the call's later hits on its counter.
    for earlier = 1, index do
      local other = checks[earlier]
      if other.counter == c then
        local is_quota = other.role > ADVISORY and other.action <= NEVER
        local has_changed = is_quota and c.used > other.after and c.used + other.needed > other.limit.ceiling
        wait = has_changed and reset(c, other.limit, other.limit.capacity - other.needed) or other.wait
        log_readings[other.place] = other.reading .. pack('<d', wait)
      end
    end
  end

  function meter.save(c, l, key)
    if c.used == 0 then return true end
    local newest = entry(c, c.length - 1).at
    for index = c.unchanged, c.length - 1 do
      local value = pack('<I7I7I5', c[index].at, c[index].before, c[index].hits)
      if index < c.stored then call('LSET', key, text(index), value) else call('RPUSH', key, value) end
    end
    if c.first > 0 or c.length < c.stored then call('LTRIM', key, text(c.first), text(c.length - 1)) end
    call('PEXPIREAT', key, expiry(newest + l.window))
  end
end
