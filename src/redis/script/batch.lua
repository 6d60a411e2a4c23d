-- Runs each call on states that are loaded once, and saves them at the end.
local RESERVE, STATUS, CHARGE, REFUND, PAUSE, RESET, RESERVE_RUN = 1, 2, 3, 4, 5, 6, 7
local REFUSED, WAS_LOST, HAS_OTHER_POLICY = 1, 2, 4

local policies, encoded_policies, policy_offset = {}, ARGV[3], 1
while policy_offset <= #encoded_policies do
  local kind, first, second, third, fourth
  kind, first, second, third, fourth, policy_offset = unpack_struct('<Bdddd', encoded_policies, policy_offset)
  local policy
  if kind == FIXED then
    -- Without a calendar, windows count from the epoch.
    policy = { kind = kind, count = first, period = second, zone = third, boundaries = { 0 }, algorithm = fixed }
    for index = 1, fourth do
      policy.boundaries[index], policy_offset = unpack_struct('<d', encoded_policies, policy_offset)
    end
  elseif kind == WINDOW then
    policy = { kind = kind, count = first, period = second, algorithm = window }
  else
    policy = { kind = kind, parts = first, interval = second, tolerance = third, queue_capacity = fourth, algorithm = bucket }
  end
  policies[#policies + 1] = policy
end

local states, replies, reply_count = {}, { pack('<d', now) }, 1
local member_states, member_permits, member_waits, member_flags = {}, {}, {}, {}
local calls, offset = ARGV[4], 1
while offset <= #calls do
  -- The members of one call: all are probed before any is charged.
  local member_count, wait, is_granted, run_bytes = 0, -MAX_WAIT, true, 0
  local operation, has_next, max_wait, lag
  repeat
    local key_index, legacy_index, policy_index, permits, debt_permits, debt_repaid_at
    operation, has_next, key_index, legacy_index, policy_index, permits, max_wait, lag, debt_permits, debt_repaid_at, offset =
      unpack_struct('<BBHHHddddd', calls, offset)
    if operation == RESERVE_RUN then
      -- The sum of the calls that follow, which are skipped if it is granted.
      operation, run_bytes, offset = RESERVE, unpack_struct('<H', calls, offset)
    end
    local policy, state, flags = policies[policy_index], states[key_index], 0
    local algorithm = policy.algorithm
    if not state then
      state = algorithm.load_state(key_index, legacy_index, policy)
      states[key_index] = state
    end
    -- A read or a refund leaves the key under the policy that it has.
    local keeps_policy = operation == STATUS or operation == REFUND
    if policy.kind == WINDOW then
      if state.policy ~= policy or state.is_untrimmed then
        window.change_policy(state, policy, keeps_policy)
      end
    elseif policy.kind == FIXED then
      fixed.change_policy(state, policy, keeps_policy)
    elseif state.policy ~= policy then
      flags = keeps_policy and HAS_OTHER_POLICY or 0
      if operation == STATUS then
        local copy = {}
        for name, value in pairs(state) do
          copy[name] = value
        end
        state = copy
      end
      if operation == REFUND then
        state.policy.kind, state.policy.algorithm = state.policy.kind or policy.kind, bucket
      else
        bucket.change_policy(state, policy)
      end
    end
    if not state.exists and debt_repaid_at > now and not state.is_foreign then
      -- The caller knows of a debt that the server has lost.
      algorithm.restore_debt(state, debt_permits, debt_repaid_at)
      state.exists, state.is_dirty, flags = true, true, flags + WAS_LOST
    end
    local own_wait, granted, due, granted_at, unused = 0
    if operation == REFUND or operation == CHARGE then
      granted, due, granted_at, unused, offset = unpack_struct('<dddd', calls, offset)
    end
    if operation == REFUND then
      if state.exists and granted_at >= state.created_at then
        -- The caller has decoded the receipt under its own policy.
        algorithm.refund_charge(state, permits, granted, due, granted_at, state.policy == policy and unused or math.huge)
        state.is_dirty = true
      end
    elseif state.is_foreign then
      is_granted = false
    elseif operation == RESERVE then
      if lag < 0 then
        wait, lag = max(wait, -lag), 0
      end
      local is_admitted
      own_wait, is_admitted = algorithm.get_wait(state, permits, lag)
      wait = max(wait, own_wait, state.paused_until - now)
      is_granted = is_granted and is_admitted
    elseif operation == CHARGE then
      -- Only a reset leaves a fraction in `created_at`.
      if granted_at >= state.created_at or state.created_at % 1 == 0 then
        algorithm.add_charge(state, permits, granted > 0 and due or 0)
        state.exists, state.is_dirty = true, true
      end
    elseif operation == PAUSE then
      state.paused_until, state.exists, state.is_dirty = max(state.paused_until, now + max_wait), true, true
    elseif operation == RESET and state.exists then
      algorithm.reset_state(state)
      state.paused_until, state.created_at, state.is_dirty = 0, now + 0.5, true
    end
    member_count = member_count + 1
    member_states[member_count], member_permits[member_count] = state, permits
    member_waits[member_count], member_flags[member_count] = own_wait, flags
  until has_next == 0

  is_granted = is_granted and (operation ~= RESERVE or wait <= max_wait)
  offset = is_granted and offset + run_bytes or offset
  for index = 1, member_count do
    local state, own_wait, receipt = member_states[index], member_waits[index], 0
    local algorithm = state.policy.algorithm
    if is_granted and operation == RESERVE then
      receipt = algorithm.add_reservation(state, member_permits[index], wait, own_wait, lag)
      own_wait, state.exists, state.is_dirty = wait, true, true
    end
    local remaining, reset_after = algorithm.get_status(state)
    reply_count = reply_count + 1
    replies[reply_count] =
      pack('<Bddddd', member_flags[index] + (is_granted and 0 or REFUSED), own_wait, remaining, reset_after, state.paused_until - now, receipt)
  end
end

for key_index, state in pairs(states) do
  if state.is_dirty and not state.is_foreign then
    state.policy.algorithm.save_state(state)
  end
  if state.is_foreign then
    reply_count = reply_count + 1
    replies[reply_count] = pack('<H', key_index)
  end
end

local reply = table.concat(replies)
call('SET', KEYS[1], pack('<d', sequence) .. reply, 'PX', ARGV[2])
return reply
