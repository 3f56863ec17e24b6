
-- Stored: how many slots are taken (3 bytes); then, from the earliest, each deadline (7) with its slots (3).
do
  local ENTRY, MAX_IN_FLIGHT, STEPS = 10, 100000, 128
  local meter = {}
  meters[6] = meter

  function meter.open(stored)
    if not stored then return { used = 0, entries = '', limit = false } end
    if #stored % ENTRY ~= 3 then return end
    local taken, position = unpack_bytes('<I3', stored)
    while position < #stored do
      local deadline, slots, after = unpack_bytes('<I7I3', stored, position)
      if deadline > now then break end
      taken, position = taken - slots, after
    end
    return { used = taken, entries = string.sub(stored, position), limit = false }
  end

  -- Adds slots that were taken at `time`, or with a negative number frees them. Most are near the end of the list.
  local function add(c, l, time, slots)
    local step = (l.window - l.window % STEPS) / STEPS
    local deadline = time + l.window
    deadline = deadline + -deadline % step
    local entries, before, held = c.entries, #c.entries, 0
    while before > 0 and unpack_bytes('<I7', entries, before - ENTRY + 1) > deadline do before = before - ENTRY end
    local later = string.sub(entries, before + 1)
    if before > 0 and unpack_bytes('<I7', entries, before - ENTRY + 1) == deadline then
      held, before = unpack_bytes('<I3', entries, before - 2), before - ENTRY
    end
    local total = math.max(held + slots, 0)
    c.entries = string.sub(entries, 1, before) .. (total > 0 and pack('<I7I3', deadline, total) or '') .. later
    c.used = c.used + total - held
  end

  function meter.take(c, l, hits)
    if c.used + hits <= MAX_IN_FLIGHT then add(c, l, now, hits) end
  end

  function meter.refund() end

  function meter.undo(c, l, hits, taken_at)
    add(c, l, taken_at, -hits)
  end

  function meter.clear(c)
    c.used, c.entries = 0, ''
  end

  function meter.save(c, l, key)
    if c.used <= 0 or c.entries == '' then return true end
    local last_deadline = unpack_bytes('<I7', c.entries, #c.entries - ENTRY + 1)
    set_until(key, pack('<I3', c.used) .. c.entries, last_deadline + l.window)
  end
end
