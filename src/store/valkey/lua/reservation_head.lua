-- The field '' of the hash that holds one client's reservations.
--
-- Stored  the version (byte); the slots taken and the IDs that have a field (3 bytes each); how far that number
--         has grown since the last search for forgotten IDs (3) and where that stopped (7); when the key
--         expires (7); then each deadline (7) with its slots (3), the earliest first
local HEAD_VERSION, HEAD, SLOTS_BYTES, SEARCH_EVERY = 1, '<BI3I3I3I7I7', 10, 64

local function make_heads()
  local HEAD_BYTES = 24
  local heads = {}

  function heads.is_valid(text)
    return #text >= HEAD_BYTES and (#text - HEAD_BYTES) % SLOTS_BYTES == 0 and string.byte(text) == HEAD_VERSION
  end

  -- How many slots a list of deadlines has for one of them, the bytes before their place, and the position after it.
  function heads.find_slots(list, deadline)
    local low, high = 0, #list / SLOTS_BYTES
    while low < high do
      local middle = (low + high - (low + high) % 2) / 2
      local found, slots, after = unpack_bytes('<I7I3', list, middle * SLOTS_BYTES + 1)
      if found == deadline then return slots, middle * SLOTS_BYTES, after end
      if found < deadline then low = middle + 1 else high = middle end
    end
    return 0, low * SLOTS_BYTES, low * SLOTS_BYTES + 1
  end

  -- The list with `slots` for a deadline, in the place that `find_slots` gave.
  function heads.with_slots(list, deadline, slots, before, after)
    local own = slots > 0 and pack('<I7I3', deadline, slots) or ''
    return string.sub(list, 1, before) .. own .. string.sub(list, after)
  end

  -- When the key must expire, now that it has a slot until `deadline`. The margin spares most calls a change.
  function heads.expiry_for(l, deadline, expires)
    return deadline + l.window > expires and deadline + 2 * l.window or expires
  end

  -- The count towards the next search for forgotten IDs. There are none to find while every ID holds a slot.
  function heads.added_since_search(added, growth, ids, used)
    return ids > used and added + growth > 0 and added + growth or 0
  end

  return heads
end

