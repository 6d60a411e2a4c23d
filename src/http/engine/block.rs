//! Blocks a key under every rate that it has or may get, so that neither a change of plan nor a reload ends that.

use std::sync::Arc;

use super::rule::{CompiledRule, PlanMember};
use crate::http::state::client_key::ClientKey;
use crate::wait::BoxFuture;

/// `refused_by` is the rate whose refusal starts the block. A key that is paused on Redis then stays as it is, since
/// another replica may have started it. Returns whether Redis confirms each pause, as futures that need not be polled.
pub fn start_block(
    rule: &Arc<CompiledRule>,
    key: &ClientKey,
    duration: u64,
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))] refused_by: Option<
        &Arc<PlanMember>,
    >,
) -> Vec<BoxFuture<'static, bool>> {
    #[cfg(feature = "redis")]
    if rule.state.is_remote() {
        use super::charge::{Charge, RuleStore};

        let (supplies_policy, extends_block) =
            (rule.overrides.contains_key(&key.local), refused_by.is_none());
        let block_member = |member| {
            let charge = Charge::new(rule, member, key.clone(), 0);
            let store = charge.select_store(supplies_policy);
            let (RuleStore::Remote(key), true) = (&store, extends_block || !store.is_paused())
            else {
                return None;
            };
            Some(Box::pin(key.block_key(duration, extends_block)) as BoxFuture<'static, bool>)
        };
        // The rule need not have kept the plan that has refused.
        let members = rule.iter_possible_plans(key.local).flat_map(|plan| plan.get_members());
        return members.chain(refused_by).filter_map(block_member).collect();
    }
    rule.state.block_key(&rule.rates, key.local, duration);
    Vec::new()
}
