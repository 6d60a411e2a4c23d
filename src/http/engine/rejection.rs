//! Why a request is not served, before its response is made.

use std::sync::Arc;

use super::charge::Charge;
use super::rule::{CompiledRule, PlanMember};
use crate::http::request::key::KeyError;
use crate::outcome::Denied;

pub enum Rejection {
    Refused(RuleRefusal),
    MissingPeer,
    TooManyValues,
    PathTooLong,
}

pub struct RuleRefusal {
    pub rule: Arc<CompiledRule>,
    /// `None` if the plan is closed, or too many requests are in flight.
    pub member: Option<Arc<PlanMember>>,
    pub key: u128,
    pub denied: Denied,
}

impl From<KeyError> for Box<Rejection> {
    #[cold]
    fn from(error: KeyError) -> Self {
        Box::new(match error {
            KeyError::MissingPeer => {
                super::telemetry::log_missing_peer();
                Rejection::MissingPeer
            }
            KeyError::TooManyValues => Rejection::TooManyValues,
        })
    }
}

impl RuleRefusal {
    /// Starts the block of each rule with `block_for` that refuses, and names the one with the longest wait.
    pub fn from_charges(charges: &[Charge<'_>], (refused_index, denied): (usize, Denied)) -> Self {
        let mut longest = (refused_index, denied.wait);
        for (index, charge) in
            charges.iter().enumerate().filter(|(_, charge)| charge.rule.source.block_for > 0)
        {
            let (store, source) = (charge.select_store(true), &charge.rule.source);
            let has_refused = || {
                let (now, ready_time) = store.as_limit().get_ready_time(0, charge.permits);
                ready_time.check_wait(now, source.max_wait).is_err()
            };
            // The longest wait may be one that its rule allows.
            let is_longest = index == refused_index && denied.wait > source.max_wait;
            if !store.is_paused() && (is_longest || charge.permits > 0 && has_refused()) {
                super::block::start_block(
                    charge.rule,
                    &charge.key,
                    source.block_for,
                    Some(charge.member),
                );
                longest =
                    if source.block_for > longest.1 { (index, source.block_for) } else { longest };
            }
        }
        let Charge { rule, member, key, .. } = &charges[longest.0];
        Self {
            rule: Arc::clone(rule),
            member: Some(Arc::clone(member)),
            key: key.local,
            denied: Denied { wait: longest.1 },
        }
    }
}
