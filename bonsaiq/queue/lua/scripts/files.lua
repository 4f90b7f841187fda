-- Tenants' files, as compressed chunks. `action` names the function.

local shelf, store = require('lib.shelf'), require('lib.store')
local call, own = redis.call, require('lib.keys').own

local FIELDS = { 'record', 'created', 'expires', 'bytes', 'chunks' }
-- An upload whose API process has died goes after this long.
local UPLOAD_S = 300

local actions = {}

function actions.write(args)
  local written = store.count(call('HGET', own('file', args.id), 'chunks'))
  if written ~= args.index then
    return { refused = written < args.index and 'lost' or nil }
  end
  local lacking = shelf.lacks_room(args.tenant, #args.data, args.space)
  if not lacking then
    shelf.add_chunk(args.id, args.tenant, args.data, args.bytes)
    shelf.remove_in('file', args.id, UPLOAD_S)
  end
  return { refused = lacking }
end

function actions.publish(args)
  if store.count(call('HGET', own('file', args.id), 'chunks')) ~= args.chunks then
    return { refused = 'lost' }
  end
  shelf.list('file', args.id, args.record, args.lifetime_s)
  shelf.remove_in('file', args.id, args.lifetime_s)
  return shelf.describe('file', args.id, FIELDS)
end

function actions.find(args)
  return shelf.find('file', FIELDS, args)
end

function actions.remove(args)
  store.write_even_if_full()
  shelf.remove('file', args.id)
  return true
end

-- Of files, and of batches that have ended.
function actions.expire()
  for _, name in ipairs(call('ZRANGEBYSCORE', own('shelf_due'), '-inf', store.seconds, 'LIMIT', 0, store.BATCH)) do
    store.write_even_if_full()
    shelf.remove(string.match(name, '^(%S+) (.*)$'))
  end
  return true
end

return function(args)
  return actions[args.action](args)
end
