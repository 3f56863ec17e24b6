
-- Header    ends with each key of this kind (2 bytes), how many IDs the batch names in it (2), and those (12 each)
-- Input     which of those IDs (2 bytes), the estimate (double), and 1 if a refusal is settled (byte)
-- Stored    a hash
-- Field ''  the version (byte); the slots taken and the IDs stored (3 bytes each); the IDs added since the
--           last search for forgotten ones (3) and where that stopped (7); when the key expires (7); then
--           each deadline (7) with its slots (3), the earliest first
-- Each ID   its stage and the settles due (a byte each); its estimate (5); when it was reserved and its
--           deadline (7 each)
meters[IN_FLIGHT] = function()
  local MAX_IN_FLIGHT, MAX_ENDED, STEPS, SEARCH_EVERY = 100000, 10000, 128, 64
  local VERSION, HEAD, HEAD_BYTES, SLOTS, ENTRY = 1, '<BI3I3I3I7I7', 24, 10, '<BBI5I7I7'
  local ENDED, OPEN, REPEATED = 1, 2, 3
  -- An ID's standing is one of the first two stages, or one of these.
  local UNKNOWN, FORFEITED = 0, 3
  local meter = {}

  -- The fields that the batch needs of each key: its IDs, and last the field ''.
  local fields_of = {}
  while header_position <= #header do
    local key, count, position = unpack_bytes('<HH', header, header_position)
    local fields = { unpack_bytes(string.rep('c12', count), header, position) }
    header_position, fields[count + 1] = fields[count + 1], ''
    fields_of[keys[key]] = fields
  end

  function meter.open(key, stored, l)
    if stored then malformed(key) end
    local fields = fields_of[key] or { '' }
    local entries = read_hash(key, 'HMGET', key, unpack_list(fields))
    local c = {
      key = key, used = 0, ids = 0, added = 0, cursor = 0, expires = 0, slots = '', changed_slots = {}, timed_out = 0,
      fields = fields, entries = entries, writes = { 'HSET', key, '', '' }, written = 4, limit = false,
      projected = false,
    }
    local head = entries[#fields]
    if not head then return c end
    if #head < HEAD_BYTES or (#head - HEAD_BYTES) % SLOTS ~= 0 or string.byte(head) ~= VERSION then malformed(key) end
    local _, position
    _, c.used, c.ids, c.added, c.cursor, c.expires, position = unpack_bytes(HEAD, head)
    while position < #head do
      local deadline, slots = unpack_bytes('<I7I3', head, position)
      if deadline > now then break end
      c.used, c.timed_out, c.limit, position = c.used - slots, c.timed_out + slots, l, position + SLOTS
    end
    c.slots = string.sub(head, position)
    return c
  end

  local function deadline_for(l, time)
    local step = (l.window - l.window % STEPS) / STEPS
    local late = time + l.window + step - 1
    return late - late % step
  end

  -- How many slots `text` has for a deadline, the bytes before their place, and the position after it.
  local function find_slots(text, deadline)
    local low, high = 0, #text / SLOTS
    while low < high do
      local middle = (low + high - (low + high) % 2) / 2
      if unpack_bytes('<I7', text, middle * SLOTS + 1) < deadline then low = middle + 1 else high = middle end
    end
    local before = low * SLOTS
    if before < #text then
      local found, slots, after = unpack_bytes('<I7I3', text, before + 1)
      if found == deadline then return slots, before, after end
    end
    return 0, before, before + 1
  end

  -- Takes a slot that is freed at `deadline` if `change` is 1, and frees one if it is -1.
  local function change_slots(c, deadline, change)
    local changed = c.changed_slots
    local slots = (changed[deadline] or find_slots(c.slots, deadline)) + change
    if slots >= 0 then changed[deadline], c.used = slots, c.used + change end
  end

  -- An ID's stage, settles due, estimate, time of reserving and deadline, or nothing if it is forgotten.
  local function entry_of(c, l, id)
    local stored = c.entries[id]
    if not stored then return end
    if #stored ~= 21 then malformed(c.key) end
    local stage, due, estimate, reserved_at, deadline = unpack_bytes(ENTRY, stored)
    if now < deadline + l.window then return stage, due, estimate, reserved_at, deadline end
  end

  local function remember(c, l, id, stage, due, estimate, reserved_at, deadline)
    local entries, writes, written = c.entries, c.writes, c.written
    if not entries[id] then c.ids, c.added = c.ids + 1, c.added + 1 end
    local entry = pack(ENTRY, stage, due < 255 and due or 255, estimate, reserved_at, deadline)
    entries[id], c.limit = entry, l
    writes[written + 1], writes[written + 2], c.written = c.fields[id], entry, written + 2
    -- The margin spares most calls a change of the key's expiry.
    if deadline + l.window > c.expires then c.expires, c.must_set_expiry = deadline + 2 * l.window, true end
  end

  local function present(c, l, check, is_allowed)
    if is_allowed and c.used >= MAX_IN_FLIGHT then return end
    local id, new_deadline = check.id, deadline_for(l, now)
    local stage, due, estimate, reserved_at, deadline = entry_of(c, l, id)
    if stage and stage ~= ENDED and now < deadline then
      remember(c, l, id, REPEATED, due, estimate, reserved_at, is_allowed and new_deadline or deadline)
    else
      due = stage and due + (stage ~= ENDED and 1 or 0) or 0
      if is_allowed then
        remember(c, l, id, OPEN, due, check.estimate, now, new_deadline)
      elseif check.settles_refusals == 1 then
        remember(c, l, id, ENDED, due + 1, 0, 0, now)
      end
    end
    if is_allowed then change_slots(c, new_deadline, 1) end
  end

  local function withdraw(c, l, check)
    local stage, due, _, _, deadline = entry_of(c, l, check.id)
    if not stage or stage == ENDED or now >= deadline then return end
    c.limit = l
    if stage == REPEATED then return change_slots(c, deadline_for(l, check.taken_at), -1) end
    change_slots(c, deadline, -1)
    remember(c, l, check.id, ENDED, due + check.settles_refusals, 0, 0, now)
  end

  local function settle(c, l, id)
    local stage, due, estimate, reserved_at, deadline = entry_of(c, l, id)
    if not stage then
      remember(c, l, id, ENDED, 0, 0, 0, now)
      return UNKNOWN, 0, 0
    end
    local standing = stage == ENDED and ENDED or FORFEITED
    if stage ~= ENDED and now >= deadline then
      remember(c, l, id, ENDED, due, 0, 0, now)
    elseif stage ~= OPEN or due > 0 then
      remember(c, l, id, stage, saturating_sub(due, 1), estimate, reserved_at, deadline)
    else
      change_slots(c, deadline, -1)
      remember(c, l, id, ENDED, 0, 0, 0, now)
      standing = OPEN
    end
    return standing, estimate, reserved_at
  end

  local function renew(c, l, id)
    local stage, due, estimate, reserved_at, deadline = entry_of(c, l, id)
    if not stage then return UNKNOWN, 0, 0 end
    if stage ~= OPEN or now >= deadline then return ENDED, estimate, reserved_at end
    change_slots(c, deadline, -1)
    deadline = deadline_for(l, now)
    change_slots(c, deadline, 1)
    remember(c, l, id, OPEN, due, estimate, reserved_at, deadline)
    return OPEN, estimate, reserved_at
  end

  -- The twin of `change_reservations` in src/store/evaluate.rs. It returns the standing, and for a
  -- settle or a renewal the estimate and the time of reserving.
  function meter.change(c, l, check, is_charged)
    local action = check.action
    if action == CLEAR then
      c.used, c.ids, c.added, c.cursor, c.expires, c.slots = 0, 0, 0, 0, 0, ''
      c.changed_slots, c.entries, c.written, c.is_cleared, c.limit = {}, {}, 4, true, l
    elseif not check.id or action == NEVER or action == REFUND then
      return UNKNOWN
    elseif action < NEVER then
      present(c, l, check, is_charged)
      return is_charged and OPEN or ENDED
    elseif action == REFUSE then
      present(c, l, check, false)
    elseif action == UNDO then
      withdraw(c, l, check)
    else
      return (action == SETTLE and settle or renew)(c, l, check.id)
    end
    return UNKNOWN
  end

  -- Looks at a few times as many IDs as were added since the last search, and removes the forgotten.
  local function remove_forgotten(c, l)
    local reply = call('HSCAN', c.key, string.format('%d', c.cursor), 'COUNT', string.format('%d', 2 * c.added))
    local found, removed, is_full = reply[2], { 'HDEL', c.key }, c.ids > c.used + MAX_ENDED
    for index = 1, #found, 2 do
      local id, entry = found[index], found[index + 1]
      if id ~= '' and #entry == 21 then
        local stage, _, _, _, deadline = unpack_bytes(ENTRY, entry)
        if now >= deadline + l.window or is_full and (stage == ENDED or now >= deadline) then
          removed[#removed + 1] = id
        end
      end
    end
    if #removed > 2 then c.ids = saturating_sub(c.ids, call(unpack_list(removed))) end
    c.cursor, c.added = tonumber(reply[1]), 0
  end

  local function head_of(c)
    return pack(HEAD, VERSION, c.used, c.ids, c.added, c.cursor, c.expires) .. c.slots
  end

  function meter.save(c, l)
    if c.is_cleared then call('DEL', c.key) end
    if c.expires == 0 then return end
    for deadline, slots in pairs(c.changed_slots) do
      local _, before, after = find_slots(c.slots, deadline)
      local own = slots > 0 and pack('<I7I3', deadline, slots) or ''
      c.slots = string.sub(c.slots, 1, before) .. own .. string.sub(c.slots, after)
    end
    c.writes[4] = head_of(c)
    call(unpack_list(c.writes, 1, c.written))
    if c.must_set_expiry then call('PEXPIREAT', c.key, expiry(c.expires)) end
    if c.added >= SEARCH_EVERY then
      remove_forgotten(c, l)
      call('HSET', c.key, '', head_of(c))
    end
  end

  return meter
end
