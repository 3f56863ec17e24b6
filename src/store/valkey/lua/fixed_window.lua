
-- Stored: the window's end (7 bytes) and its count (5). A client that has spent credit also has the part of the count
-- that credit paid for (5) and all the credit that it has spent (7), and its key does not expire.
do
  local EPOCH, FIRST_CALL = 0, 1
  -- How a client's periods have changed. See `Calendar::run_on`.
  local UNDONE, ANCHORED = 2, 3
  local meter = {}
  meters[1] = meter

  local function window_end(l, time)
    if time < l.pinned_end then return l.pinned_end end
    if l.alignment == EPOCH then return time - time % l.window + l.window end
    if l.alignment == FIRST_CALL then return time + l.window end
    -- A calendar: three period boundaries around the replica's time.
    if time < l.first then return l.first end
    if time < l.second then return l.second end
    return time < l.third and l.third or time + l.window
  end

  local function window_start(l, ends)
    if l.alignment <= FIRST_CALL then return ends - l.window end
    if now < l.first then return l.first - l.window end
    return now < l.second and l.first or l.second
  end

  local function changed_end(l, ends)
    if l.change == ANCHORED then
      local is_current = now >= l.changed and (ends == l.second or ends == l.third)
      return is_current and ends or math.min(ends, l.changed)
    end
    if l.change == UNDONE and ends > l.second and ends < l.third then return window_end(l, now) end
    local is_running = ends > now or ends > l.changed and ends > window_start(l)
    return is_running and ends <= l.third and window_end(l, math.max(now, ends - 1)) or ends
  end

  function meter.open(stored, l)
    local ends, count, from_credit, credit_spent = 0, 0, nil, nil
    if stored then
      if #stored == 12 then
        ends, count = unpack_bytes('<I7I5', stored)
      elseif #stored == 24 then
        ends, count, from_credit, credit_spent = unpack_bytes('<I7I5I5I7', stored)
      else
        return
      end
      if l.change > 0 and count > 0 then ends = changed_end(l, ends) end
    end
    if now >= ends or count == 0 and l.alignment == FIRST_CALL then
      ends, count, from_credit = window_end(l, now), 0, credit_spent and 0
    end
    local c = { used = count, ends = ends, has_expiry = count > 0 and not credit_spent, limit = false }
    if credit_spent then c.from_credit, c.credit_spent = from_credit, credit_spent end
    return c
  end

  function meter.ceiling(c, l)
    local ceiling, credit = l.ceiling + (c.from_credit or 0), l.credit - (c.credit_spent or 0)
    return credit > 0 and math.max(ceiling, c.used) + credit or ceiling
  end

  local function spend_credit(c, hits)
    if hits ~= 0 then c.from_credit, c.credit_spent = (c.from_credit or 0) + hits, (c.credit_spent or 0) + hits end
  end

  function meter.take(c, l, hits)
    if hits > MAX_COUNT - c.used then hits = MAX_COUNT - c.used end
    if l.credit > 0 then
      local size_left = saturating_sub(l.capacity + (c.from_credit or 0), c.used)
      spend_credit(c, math.min(saturating_sub(hits, size_left), saturating_sub(l.credit, c.credit_spent or 0)))
    end
    c.used = c.used + hits
  end

  function meter.refund(c, l, hits)
    if c.from_credit then
      local overage = saturating_sub(c.used - c.from_credit, l.capacity)
      spend_credit(c, -math.min(saturating_sub(hits, overage), c.from_credit))
    end
    c.used = saturating_sub(c.used, hits)
  end

  local function holds(c, l, time)
    return time >= window_start(l, c.ends) and (l.alignment ~= EPOCH or time < c.ends)
  end

  function meter.undo(c, l, hits, taken_at)
    if holds(c, l, taken_at) then meter.refund(c, l, hits) end
  end

  function meter.add(c, l, hits, taken_at)
    if holds(c, l, taken_at) then meter.take(c, l, hits) end
  end

  function meter.clear(c, l)
    c.used, c.ends, c.has_expiry, c.from_credit = 0, window_end(l, now), false, c.from_credit and 0
  end

  function meter.raise(c, count, from_credit, credit_spent)
    c.used = math.max(c.used, count)
    c.from_credit = math.min(math.max(c.from_credit or 0, from_credit), c.used)
    c.credit_spent = math.max(c.credit_spent or 0, credit_spent, c.from_credit)
  end

  function meter.return_credit(c, hits)
    if c.credit_spent then c.credit_spent = math.max(c.credit_spent - hits, c.from_credit) end
  end

  function meter.spend_earlier_credit(c, l, hits)
    local spent = c.credit_spent or 0
    c.from_credit, c.credit_spent = c.from_credit or 0, spent + math.min(hits, saturating_sub(l.credit, spent))
  end

  function meter.save(c, l, key)
    if c.credit_spent and c.credit_spent > 0 then
      call('SET', key, pack('<I7I5I5I7', c.ends, c.used, c.from_credit, c.credit_spent))
    elseif c.used == 0 then
      return true
    elseif c.has_expiry and l.run_on == 0 then
      call('SET', key, pack('<I7I5', c.ends, c.used), 'KEEPTTL')
    else
      set_until(key, pack('<I7I5', c.ends, c.used), c.ends + l.run_on)
    end
  end
end
