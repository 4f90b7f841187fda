-- The prompt tokens that each job of a version still has to have read, with their sum under `*`.

local call, own, count = redis.call, require('lib.keys').own, require('lib.store').count

local unread = {}

function unread.set(model, id, tokens)
  local key = own('unread', model)
  local change = tokens - count(call('HGET', key, id))
  if change == 0 then
    return
  elseif tokens > 0 then
    call('HSET', key, id, tokens)
  else
    call('HDEL', key, id)
  end
  if call('HINCRBY', key, '*', change) <= 0 then
    call('DEL', key)
  end
end

function unread.total(model)
  return count(call('HGET', own('unread', model), '*'))
end

return unread
