-- A bucket, as algorithm/gcra.rs and algorithm/ledger.rs have it. `backlog` is how far the theoretical
-- arrival time is ahead of now. A microsecond is `parts` long, and a permit `interval`.
local bucket = {}
local MAX_REFUND_RECORDS = 64
local LEDGER = '<ddddddd'

local function read_ledger(state)
  if state.ledger == '' then
    return 0, 0, 0, 0, 0, 0, 0, ''
  end
  local horizon, deferred_due, deferred_from, changed_at, max_rate, change_slack, reserved, rest =
    unpack_struct(LEDGER, state.ledger)
  return horizon, deferred_due, deferred_from, changed_at, max_rate, change_slack, reserved, string.sub(state.ledger, rest)
end

-- Stored permits are converted, and debt keeps its due time.
function bucket.change_policy(state, policy)
  local old = state.policy
  if old.parts == policy.parts and old.interval == policy.interval and old.tolerance == policy.tolerance then
    state.policy = policy
    return
  end
  local unused = old.tolerance - max(state.backlog, 0)
  if state.backlog <= 0 then
    -- As if it had expired, which a key that was reset has not.
    state.backlog = 0
  elseif unused < 0 then
    state.backlog = policy.tolerance + ceil(-unused / old.parts) * policy.parts
  elseif policy.kind == TOKEN then
    local permits = floor(unused / old.interval)
    local fraction = (unused - permits * old.interval) / old.interval
    state.backlog = max(0, policy.tolerance - permits * policy.interval - floor(fraction * policy.interval))
  else
    state.backlog = policy.tolerance - floor(unused / max(old.tolerance, 1) * policy.tolerance)
  end
  local horizon, deferred_due, _, changed_at, max_rate, change_slack, _, records = read_ledger(state)
  local slack = unused < 0 and 0 or state.backlog / policy.interval
  max_rate = max(max_rate, old.parts / old.interval, policy.parts / policy.interval)
  slack = changed_at > 0 and min(slack, change_slack) or slack
  state.ledger = pack(LEDGER, max(horizon, deferred_due), 0, 0, now, max_rate, slack, 0) .. records
  state.policy, state.is_dirty = policy, true
end

-- Format 1 has no rate, so it is read under the caller's.
local function read_format_1(state, value)
  local full_at, part, parts, _, created_at = unpack_struct('<xddddd', value)
  state.backlog = (full_at - now) * state.policy.parts + ceil(part / parts * state.policy.parts)
  state.created_at, state.expires_at, state.exists = created_at, full_at, true
end

function bucket.load_state(key_index, legacy_index, policy)
  local state = {
    key = KEYS[key_index], policy = policy, backlog = -MAX_WAIT, paused_until = 0, created_at = now,
    expires_at = 0, ledger = '', is_dirty = false, exists = false,
  }
  local value, legacy = stored[key_index], stored[legacy_index]
  if not value then
    state.is_new = true
    if legacy and #legacy == 41 and string.byte(legacy) == 1 then
      read_format_1(state, legacy)
      -- Another rule may have shared that key at a slower rate.
      state.backlog = policy.kind == TOKEN and min(state.backlog, policy.tolerance) or state.backlog
    end
  elseif #value >= 65 and string.byte(value) == 2 then
    local written_at, backlog, parts, interval, tolerance
    written_at, backlog, parts, interval, tolerance, state.paused_until, state.created_at, state.expires_at =
      unpack_struct('<xdddddddd', value)
    state.backlog, state.exists = backlog - (now - written_at) * parts, true
    if #value > 65 then
      state.ledger = string.sub(value, 66)
    end
    if parts ~= policy.parts or interval ~= policy.interval or tolerance ~= policy.tolerance then
      state.policy = { parts = parts, interval = interval, tolerance = tolerance }
    end
  elseif #value == 41 and string.byte(value) == 1 then
    read_format_1(state, value)
  else
    state.is_foreign = true
  end
  return state
end

function bucket.restore_debt(state, permits, repaid_at)
  state.backlog = min((repaid_at - now) * state.policy.parts, permits * state.policy.interval)
end

-- Microseconds from now until `permits` fit, and whether a bounded queue has room for them.
function bucket.get_wait(state, permits, lag)
  local policy = state.policy
  local start, cost = max(state.backlog, -lag * policy.parts), permits * policy.interval
  local wait = max(ceil((start + (policy.kind == TOKEN and cost or 0) - policy.tolerance) / policy.parts), -lag)
  return wait, wait <= 0 or start + cost <= policy.queue_capacity
end

-- Returns the tolerance that was unused at the due time.
function bucket.add_reservation(state, permits, wait, own_wait, lag)
  local policy = state.policy
  local start = max(state.backlog, -lag * policy.parts)
  if wait > own_wait then
    local horizon, deferred_due, _, changed_at, max_rate, change_slack, _, records = read_ledger(state)
    state.ledger = pack(LEDGER, max(horizon, deferred_due), now + wait, start, changed_at, max_rate, change_slack, now) .. records
    start = max(start, wait * policy.parts)
  end
  state.backlog = min(start + permits * policy.interval, MAX_WAIT * policy.parts)
  return wait * policy.parts + policy.tolerance - start
end

function bucket.add_charge(state, permits)
  bucket.add_reservation(state, permits, 0, 0, 0)
end

function bucket.refund_charge(state, returned, granted, due, granted_at, unused)
  local policy, backlog = state.policy, state.backlog
  local parts, interval = policy.parts, policy.interval
  local horizon, deferred_due, deferred_from, changed_at, max_rate, change_slack, deferred_at, records = read_ledger(state)
  local lowered_permits = 0
  for offset = 1, #records, 24 do
    local refunded_at, other_granted_at, permits = unpack_struct('<ddd', records, offset)
    if refunded_at >= granted_at and other_granted_at <= granted_at then
      lowered_permits = lowered_permits + permits
    end
  end
  local due_position, restorable = (due - now) * parts, returned * interval
  local start = due_position + policy.tolerance - unused
  local min_start = max(min(start, due_position), due_position - (due ~= granted_at and parts or 0))
  local grant_end = max(start - lowered_permits * interval, min_start) + granted * interval
  local latest_due = max(backlog - policy.tolerance - (policy.kind == TOKEN and 0 or interval), (max(horizon, deferred_due) - now) * parts, 0)
  local is_newest, lowered = granted_at > changed_at and backlog - grant_end < interval, nil
  if granted_at <= changed_at then
    -- The receipt is in another policy's units. Assume that permits were earned at the fastest rate.
    local earned = max(now + latest_due / parts - due, 0) * max_rate
    local permits = max(min(granted, change_slack) - earned, 0)
    lowered = max(backlog - floor(min(returned, permits) * interval), 0)
    change_slack = change_slack - min(returned, permits)
  elseif is_newest and due == deferred_due and returned == granted and backlog <= due_position + restorable then
    -- No other charge lies after the due time, so this is the deferred one.
    lowered, deferred_due = max(deferred_from - (now - deferred_at) * parts, 0), 0
  elseif is_newest then
    lowered = max(backlog - restorable, 0)
  else
    lowered = backlog - max(min(restorable, grant_end - latest_due), 0)
  end
  if lowered >= backlog then
    return
  end
  if not is_newest then
    if #records >= 24 * MAX_REFUND_RECORDS then
      local _, first_granted_at, first_permits, refunded_at, second_granted_at, second_permits = unpack_struct('<dddddd', records)
      records = pack('<ddd', refunded_at, min(first_granted_at, second_granted_at), first_permits + second_permits) .. string.sub(records, 49)
    end
    records = records .. pack('<ddd', now, granted_at, ceil((backlog - lowered) / interval))
    horizon, deferred_due = max(horizon, now + ceil(latest_due / parts)), 0
  elseif returned < granted then
    -- The lowered backlog no longer shows when the rest falls due.
    horizon = max(horizon, due)
  end
  state.backlog = lowered
  state.ledger = pack(LEDGER, horizon, deferred_due, deferred_from, changed_at, max_rate, change_slack, deferred_at) .. records
end

function bucket.reset_state(state)
  state.backlog, state.ledger = 0, ''
end

-- The single requests that would pass, and the microseconds until the bucket is full.
function bucket.get_status(state)
  local policy, backlog = state.policy, max(state.backlog, 0)
  local unused = policy.tolerance - backlog
  return unused < 0 and 0 or floor(unused / policy.interval) + (policy.kind == TOKEN and 0 or 1), ceil(backlog / policy.parts)
end

function bucket.save_state(state)
  local policy = state.policy
  local backlog = max(state.backlog, -1000000 * policy.parts)
  -- The expiry never moves back, so that a key that is gone early is known to have been lost.
  local expires_at = max(state.expires_at, now + ceil(backlog / policy.parts), state.paused_until, now)
  local value = pack('<Bdddddddd', 2, now, backlog, policy.parts, policy.interval, policy.tolerance, state.paused_until, state.created_at, expires_at)
  if state.ledger ~= '' then
    value = value .. state.ledger
  end
  write_string(state, value, expires_at)
end

