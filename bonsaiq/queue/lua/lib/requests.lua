-- The large values of a request, which lie once in a string that its jobs share. requests.py writes it.

local call, own = redis.call, require('lib.keys').own

local requests = {}

-- A job's id is its request's, and four digits more.
local function key_of(id, name)
  return own(name, string.sub(id, 1, -5))
end

-- Until now the string had a short lifetime, in case its jobs never came. False if it is gone.
function requests.keep(ids)
  if call('EXISTS', key_of(ids[1], 'request')) == 0 then
    return false
  end
  for _, id in ipairs(ids) do
    call('SADD', key_of(id, 'sharers'), id)
  end
  call('PERSIST', key_of(ids[1], 'request'))
  return true
end

function requests.discard(id)
  call('UNLINK', key_of(id, 'request'))
end

function requests.release(id)
  if call('SREM', key_of(id, 'sharers'), id) == 1 and call('EXISTS', key_of(id, 'sharers')) == 0 then
    requests.discard(id)
  end
end

-- A job's prefix hashes, from its fields `prefixes` and `prefixes_at`.
function requests.prefixes(id, inline, span)
  local first, after = string.match(span or '', '^(%d+) (%d+)$')
  return first and call('GETRANGE', key_of(id, 'request'), first, after - 1) or inline or ''
end

return requests
