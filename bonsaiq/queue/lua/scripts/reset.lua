-- For a Redis that has outlived every process that used it. True while there is more to do.

local store, transitions = require('lib.store'), require('lib.transitions')
local call, own = redis.call, require('lib.keys').own

return function()
  store.write_even_if_full()
  for _, name in ipairs(call('ZRANGE', own('leases'), 0, -1)) do
    transitions.remove_worker(name, false)
  end
  call('DEL', own('latest'))
  local client = call('ZRANGE', own('clients'), 0, 0)[1]
  if client then
    transitions.remove_client(client)
  end
  return client ~= nil
end
