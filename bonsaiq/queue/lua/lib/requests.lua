-- The large values of a request, which lie once in a string that its jobs share. requests.py writes it.

local call, own = redis.call, require('lib.keys').own

local requests = {}

-- From this size on, as with images, a request counts against its account's room. So few are listed at a time.
local LARGE_BYTES = 256 * 1024

-- A job's id is its request's, and four digits more.
local function request_of(id)
  return string.sub(id, 1, -5)
end

local function key_of(id, name)
  return own(name, request_of(id))
end

-- Each class has its own room, so that a batch cannot shut out its tenant's chats.
local function large_key(tenant, background)
  return own('large', string.match(tenant, '^[^.]*') .. (background and ':background' or ''))
end

local function size_of(id)
  return call('STRLEN', key_of(id, 'request'))
end

-- A request that is alone always fits.
function requests.fits(id, queue, room_bytes)
  local size, held = size_of(id), 0
  if size >= LARGE_BYTES then
    for _, other in ipairs(call('SMEMBERS', large_key(queue.tenant, queue.background))) do
      held = held + call('STRLEN', own('request', other))
    end
  end
  return held == 0 or held + size <= room_bytes
end

-- Until now the string had a short lifetime, in case its jobs never came. False if it is gone.
function requests.keep(ids, queue)
  if call('EXISTS', key_of(ids[1], 'request')) == 0 then
    return false
  end
  for _, id in ipairs(ids) do
    call('SADD', key_of(id, 'sharers'), id)
  end
  call('PERSIST', key_of(ids[1], 'request'))
  if size_of(ids[1]) >= LARGE_BYTES then
    call('SADD', large_key(queue.tenant, queue.background), request_of(ids[1]))
  end
  return true
end

function requests.discard(id)
  call('UNLINK', key_of(id, 'request'))
end

function requests.release(id, tenant)
  if call('SREM', key_of(id, 'sharers'), id) == 1 and call('EXISTS', key_of(id, 'sharers')) == 0 then
    if size_of(id) >= LARGE_BYTES then
      call('SREM', large_key(tenant, false), request_of(id))
      call('SREM', large_key(tenant, true), request_of(id))
    end
    requests.discard(id)
  end
end

-- A job's prefix hashes, from its fields `prefixes` and `prefixes_at`.
function requests.prefixes(id, inline, span)
  local first, after = string.match(span or '', '^(%d+) (%d+)$')
  return first and call('GETRANGE', key_of(id, 'request'), first, after - 1) or inline or ''
end

return requests
