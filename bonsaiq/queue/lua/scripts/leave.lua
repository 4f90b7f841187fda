-- Removes a worker at once: one that exits, or one that its supervisor saw die.

local store, transitions = require('lib.store'), require('lib.transitions')

return function(args)
  store.write_even_if_full()
  transitions.remove_worker(args.worker, args.died)
  return true
end
