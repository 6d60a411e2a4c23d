//! Blocks a key under every rate that it has or may get, so that neither a change of plan nor a reload ends that.

use std::sync::Arc;

use super::charge::list_charges;
use super::rule::CompiledRule;
use crate::http::state::client_key::ClientKey;
use crate::wait::BoxFuture;

/// On Redis it returns whether the server confirms each pause, as futures that need not be polled. Unless
/// `extends_block` is set, a key that is paused there stays as it is.
pub fn start_block(
    rule: &Arc<CompiledRule>,
    key: &ClientKey,
    duration: u64,
    extends_block: bool,
) -> Vec<BoxFuture<'static, bool>> {
    if !rule.state.is_remote() {
        rule.state.block_key(&rule.rates, key.local, duration);
        return Vec::new();
    }
    let supplies_policy = rule.overrides.contains_key(&key.local);
    let charges =
        rule.iter_possible_plans(key.local).flat_map(|plan| list_charges(rule, plan, key));
    charges
        .filter_map(|charge| {
            charge.select_store(supplies_policy).block_key(duration, extends_block)
        })
        .collect()
}
