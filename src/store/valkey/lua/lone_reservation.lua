-- A shorter way to apply the usual reserve and the usual settle, for a call that has no other check. A counter pays
-- off only when several of a batch's calls share it, so these steps open none, and write at once. In any other case,
-- or if the store refuses the write, they change nothing and return nothing.
local function make_lone_steps(heads, settled_ids)
  local EMPTY_HEAD = pack(HEAD, HEAD_VERSION, 0, 0, 0, 0, 0)
  local try = redis.pcall
  local lone = {}

  -- The head with one ID and its slot added or removed, the slots that are then taken, and the key's expiry if that
  -- changes. It returns nothing if slots have timed out, or if a search for forgotten IDs is due.
  local function changed_head(head, l, deadline, change)
    if not heads.is_valid(head) then return end
    local _, used, ids, added, cursor, expires, position = unpack_bytes(HEAD, head)
    local list = string.sub(head, position)
    if list ~= '' and unpack_bytes('<I7', list) <= now then return end
    local slots, before, after = heads.find_slots(list, deadline)
    slots, used, ids = slots + change, used + change, ids + change
    added = heads.added_since_search(added, change, ids, used)
    if slots < 0 or ids < 0 or added >= SEARCH_EVERY then return end
    local new_expires = heads.expiry_for(l, deadline, expires)
    head = pack(HEAD, HEAD_VERSION, used, ids, added, cursor, new_expires)
      .. heads.with_slots(list, deadline, slots, before, after)
    return head, used, new_expires ~= expires and new_expires
  end

  -- Stores a new ID with its `entry`, if that leaves at most `most` slots taken. Returns how many are.
  function lone.reserve(key, id, l, entry, deadline, most)
    local stored = try('HMGET', key, '', id)
    if stored.err or stored[2] then return end
    local head, used, expires = changed_head(stored[1] or EMPTY_HEAD, l, deadline, 1)
    if not head or used > most then return end
    if type(try('HSET', key, '', head, id, entry)) ~= 'number' then return end
    if expires then call('PEXPIREAT', key, expiry(expires)) end
    return used
  end

  -- Ends an open reservation. Returns the slots that are still taken, its estimate, and when it was made.
  function lone.settle(key, id, l)
    local stored = try('HMGET', key, '', id, '+')
    if not (stored[1] and stored[2] and #stored[2] == ENTRY_BYTES) then return end
    local stage, due, estimate, reserved_at, deadline = unpack_bytes(ENTRY, stored[2])
    if stage ~= OPEN or due > 0 or now >= deadline then return end
    local head, used, expires = changed_head(stored[1], l, deadline, -1)
    local newest = settled_ids.append(stored[3], id)
    if not head or expires or not newest then return end
    if type(try('HSET', key, '', head, '+', newest)) ~= 'number' then return end
    call('HDEL', key, id)
    return used, estimate, reserved_at
  end

  return lone
end

