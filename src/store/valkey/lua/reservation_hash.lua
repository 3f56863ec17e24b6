
-- Reads and writes the hash that holds one client's reservations.
--
-- Header    ends with each key of this kind (2 bytes), how many IDs the batch names in it (2), and those (12 each)
-- Stored    a hash, which also has the fields of reservation_head.lua and settled_ids.lua
-- Each ID   its stage and the settles due (a byte each); its estimate (5); when it was reserved and its
--           deadline (7 each)
local ENTRY, ENTRY_BYTES = '<BBI5I7I7', 21
local ENDED, OPEN, REPEATED = 1, 2, 3

local function make_reservation_hash(heads, settled_ids)
  local MAX_ENDED = 10000
  -- An ID with this entry is stored by settled_ids.lua, and has no field of its own.
  local JUST_SETTLED = pack(ENTRY, ENDED, 0, 0, 0, now)
  local hash = { JUST_SETTLED = JUST_SETTLED }

  -- For each key, how many IDs the batch names, and where they start in the header.
  local id_counts, ids_at = {}, {}
  while header_position <= #header do
    local key, count, position = unpack_bytes('<HH', header, header_position)
    id_counts[keys[key]], ids_at[keys[key]], header_position = count, position, position + 12 * count
  end

  -- One of the IDs that the batch names in a key, or nothing if there are enough of them to be worth a counter.
  function hash.one_of_few_ids(key, number)
    if id_counts[key] > 2 then return end
    local after = ids_at[key] + 12 * number
    return string.sub(header, after - 12, after - 1)
  end

  function hash.open(key, stored, l)
    if stored then malformed(key) end
    local count = id_counts[key] or 0
    local fields = { unpack_bytes(string.rep('c12', count), header, ids_at[key] or 1) }
    -- After the IDs, `unpack_bytes` gives the position that it has reached, which these replace.
    fields[count + 1], fields[count + 2] = '', '+'
    local entries = read_hash(key, 'HMGET', key, unpack_list(fields))
    local head = entries[#fields - 1]
    -- `entries` are as they are stored, and `changed` has those that this batch replaces. Both go by an
    -- ID's number, which is its position in `fields`.
    local c = {
      key = key, used = 0, ids = 0, added = 0, cursor = 0, expires = 0, slots = '', changed_slots = {}, timed_out = 0,
      fields = fields, entries = entries, changed = {}, newest = entries[#fields], limit = false, projected = false,
    }
    if not head then return c end
    if not heads.is_valid(head) then malformed(key) end
    local _, position
    _, c.used, c.ids, c.added, c.cursor, c.expires, position = unpack_bytes(HEAD, head)
    while position < #head do
      local deadline, slots = unpack_bytes('<I7I3', head, position)
      if deadline > now then break end
      c.used, c.timed_out, position = c.used - slots, c.timed_out + slots, position + SLOTS_BYTES
      c.has_timed_out, c.limit = true, l
    end
    c.slots = string.sub(head, position)
    return c
  end

  function hash.clear(c)
    c.used, c.ids, c.added, c.cursor, c.expires, c.slots, c.changed_slots = 0, 0, 0, 0, 0, '', {}
    c.entries, c.changed, c.newest, c.settled = {}, {}, false, nil
    c.has_timed_out, c.is_cleared = false, true
  end

  -- Takes a slot that is freed at `deadline` if `change` is 1, and frees one if it is -1.
  function hash.change_slots(c, deadline, change)
    local changed = c.changed_slots
    local slots = (changed[deadline] or heads.find_slots(c.slots, deadline)) + change
    if slots >= 0 then changed[deadline], c.used = slots, c.used + change end
  end

  -- An ID's stage, settles due, estimate, time of reserving and deadline, or nothing if it is forgotten.
  function hash.entry_of(c, l, number)
    local stored = c.changed[number] or c.entries[number]
    if not stored then return end
    if #stored ~= ENTRY_BYTES then malformed(c.key) end
    local stage, due, estimate, reserved_at, deadline = unpack_bytes(ENTRY, stored)
    if now < deadline + l.window then return stage, due, estimate, reserved_at, deadline end
  end

  -- Whether an ID that has no entry was settled within the last timeout.
  function hash.was_settled(c, l, number)
    local ended_at = settled_ids.find(c, c.fields[number])
    return ended_at and now < ended_at + l.window
  end

  -- Looks at a few times as many IDs as were added since the last search, and removes the forgotten.
  local function remove_forgotten(c, l)
    local reply = call('HSCAN', c.key, string.format('%d', c.cursor), 'COUNT', string.format('%d', 2 * c.added))
    local found, removed, is_full = reply[2], { 'HDEL', c.key }, c.ids > c.used + MAX_ENDED
    for index = 1, #found, 2 do
      local id, entry = found[index], found[index + 1]
      if #id == 12 and #entry == ENTRY_BYTES then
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
    return pack(HEAD, HEAD_VERSION, c.used, c.ids, c.added, c.cursor, c.expires) .. c.slots
  end

  -- The commands that store the batch's entries, and delete those that need no field any more.
  local function commands_for_ids(c, l)
    local fields, entries, changed = c.fields, c.entries, c.changed
    local writes, deletes, settled = { 'HSET', c.key, '', '' }, { 'HDEL', c.key }, {}
    local write_count, delete_count, settled_count, growth = 4, 2, 0, 0
    for number = 1, #fields - 2 do
      local entry = changed[number]
      if entry == JUST_SETTLED then
        settled_count = settled_count + 1
        settled[settled_count] = fields[number]
        if entries[number] then
          delete_count, growth = delete_count + 1, growth - 1
          deletes[delete_count] = fields[number]
        end
      elseif entry then
        writes[write_count + 1], writes[write_count + 2], write_count = fields[number], entry, write_count + 2
        if not entries[number] then growth = growth + 1 end
      end
    end
    if settled_count > 0 then settled_ids.add(c, l, settled, writes, deletes) end
    c.ids = math.max(c.ids + growth, 0)
    c.added = heads.added_since_search(c.added, growth, c.ids, c.used)
    return writes, deletes
  end

  function hash.save(c, l)
    if c.is_cleared then call('DEL', c.key) end
    if not (next(c.changed) or next(c.changed_slots) or c.has_timed_out) then return end
    local last_deadline = now
    for deadline, slots in pairs(c.changed_slots) do
      local _, before, after = heads.find_slots(c.slots, deadline)
      c.slots = heads.with_slots(c.slots, deadline, slots, before, after)
      if deadline > last_deadline then last_deadline = deadline end
    end
    local old_expires = c.expires
    c.expires = heads.expiry_for(l, last_deadline, c.expires)

    local writes, deletes = commands_for_ids(c, l)
    writes[4] = head_of(c)
    call(unpack_list(writes))
    if c.expires ~= old_expires then call('PEXPIREAT', c.key, expiry(c.expires)) end
    if #deletes > 2 then call(unpack_list(deletes)) end
    if c.added >= SEARCH_EVERY then
      remove_forgotten(c, l)
      call('HSET', c.key, '', head_of(c))
    end
  end

  return hash
end
