
-- Remembers the IDs that ended with no settle still due, which most do. Only a settle or a renewal of an ID
-- that is not open looks for one. So they are kept in pages, which are quick to add to and to drop, but slower
-- to search than fields.
--
-- The pages are fields of the hash that reservation_hash.lua describes.
-- Field +      the numbers of the oldest full page and of the next (4 bytes each), then the newest IDs
-- Each page    its field is its number (4 bytes). It has 64 IDs (12 each), each followed by when it ended (7)
local function make_settled_ids()
  local RECORD, PAGE_BYTES, MAX_PAGES = 19, 64 * 19, 156
  local settled_ids, time = {}, pack('<I7', now)

  local function is_newest(field)
    if #field % RECORD ~= 8 then return false end
    local oldest, next_page = unpack_bytes('<I4I4', field)
    return oldest <= next_page and next_page <= oldest + MAX_PAGES
  end

  -- A field that is not in this form counts as empty, and is replaced.
  local function read_newest(c)
    if not (c.newest and is_newest(c.newest)) then return 0, 0, '' end
    local oldest, next_page, position = unpack_bytes('<I4I4', c.newest)
    return oldest, next_page, string.sub(c.newest, position)
  end

  -- All the pages as one text, the oldest first.
  local function read_all(c)
    local oldest, next_page, newest = read_newest(c)
    if oldest == next_page then return newest end
    local fields = {}
    for number = oldest, next_page - 1 do fields[#fields + 1] = pack('<I4', number) end
    local pages = read_hash(c.key, 'HMGET', c.key, unpack_list(fields))
    for index = 1, #fields do
      if not pages[index] or #pages[index] ~= PAGE_BYTES then pages[index] = '' end
    end
    pages[#fields + 1] = newest
    return table.concat(pages)
  end

  -- When an ID last ended, if that is known.
  function settled_ids.find(c, id)
    c.settled = c.settled or read_all(c)
    local start, ended_at = string.find(c.settled, id, 1, true), nil
    while start do
      if start % RECORD == 1 then ended_at = unpack_bytes('<I7', c.settled, start + #id) end
      start = string.find(c.settled, id, start + 1, true)
    end
    return ended_at
  end

  local function is_forgotten(c, l, number)
    local page = call('HGET', c.key, pack('<I4', number))
    return not page or #page ~= PAGE_BYTES or now >= unpack_bytes('<I7', page, PAGE_BYTES - 6) + l.window
  end

  -- The field + with one more ID that has ended now, or nothing if that would fill a page.
  function settled_ids.append(field, id)
    if not field then return pack('<I4I4', 0, 0) .. id .. time end
    if is_newest(field) and #field + RECORD < PAGE_BYTES then return field .. id .. time end
  end

  -- Adds IDs that have ended now. The fields to set go in `writes`, and those to delete in `deletes`.
  function settled_ids.add(c, l, ids, writes, deletes)
    local oldest, next_page, newest = read_newest(c)
    local first_new_page = next_page
    newest = newest .. table.concat(ids, time) .. time
    while #newest >= PAGE_BYTES do
      writes[#writes + 1] = pack('<I4', next_page)
      writes[#writes + 1] = string.sub(newest, 1, PAGE_BYTES)
      newest, next_page = string.sub(newest, PAGE_BYTES + 1), next_page + 1
    end
    if next_page > first_new_page then
      while oldest < first_new_page and (next_page - oldest > MAX_PAGES or is_forgotten(c, l, oldest)) do
        deletes[#deletes + 1], oldest = pack('<I4', oldest), oldest + 1
      end
    end
    writes[#writes + 1] = '+'
    writes[#writes + 1] = pack('<I4I4', oldest, next_page) .. newest
  end

  return settled_ids
end
