//! Which state each rate of a rule has. It follows the rate's period, through reloads and across plans.

use std::sync::{Arc, Mutex, OnceLock};

use super::timer::RuleClock;
#[cfg(feature = "redis")]
use crate::redis::{backend::RedisBackend, keys::KIND_LETTERS};
use crate::sync::lock_mutex;
use crate::{AnyPolicy, KeyedLimiter, Limiter};

pub const MAX_RATE_COUNT: usize = 4;

/// Past this many periods in one rule's plans, further ones share a state by their position.
const MAX_PERIOD_COUNT: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub struct RateId {
    pub period: u64,
    /// How many of the plan's rates have this period and a lower count.
    pub rank: usize,
}

impl RateId {
    pub fn list_ids(policies: &[AnyPolicy]) -> Vec<Self> {
        let rates = policies.iter().map(AnyPolicy::get_rate).zip(0..);
        let create_id = |(rate, index): (crate::Rate, usize)| {
            let is_lower = |(other, other_index): &(crate::Rate, usize)| {
                other.period == rate.period && (other.count, *other_index) < (rate.count, index)
            };
            Self { period: rate.period, rank: rates.clone().filter(is_lower).count() }
        };
        rates.clone().map(create_id).collect()
    }
}

pub type Table = KeyedLimiter<u128, AnyPolicy, RuleClock>;

pub enum LocalStore {
    Global(Box<Limiter<AnyPolicy, RuleClock>>),
    Keyed(Box<Table>),
}

impl LocalStore {
    pub fn pause_key(&self, key: u128, duration: std::time::Duration) {
        match self {
            Self::Global(limiter) => limiter.pause_grants(duration),
            Self::Keyed(table) => table.select_key(&key).pause_grants(duration),
        }
    }
}

/// The limits for one rate.
#[derive(Default)]
pub struct RateState {
    pub local: OnceLock<LocalStore>,
    /// For each kind of state.
    #[cfg(feature = "redis")]
    pub remote: [OnceLock<Arc<RedisBackend>>; KIND_LETTERS.len()],
}

pub struct RuleRates {
    /// Whether the rule has one rate of its own. That state is the first, and stays under a new period.
    pub is_single: bool,
    has_plans: bool,
    states: Mutex<Vec<(RateId, Arc<RateState>)>>,
}

impl RuleRates {
    /// The states of the rule's `own` rates, and of its `previous` plans if it `has_plans`.
    pub fn new(own: &[AnyPolicy], has_plans: bool, previous: Option<&Self>) -> Self {
        let (mut spare, is_single) =
            (previous.map(Self::collect_states).unwrap_or_default(), own.len() == 1);
        let take_state = |id| {
            let index = spare.iter().position(|(spare_id, _)| *spare_id == id);
            let index = if is_single && previous.is_some_and(|previous| previous.is_single) {
                Some(0)
            } else {
                index
            };
            (id, index.map(|index| spare.remove(index).1).unwrap_or_default())
        };
        let mut states: Vec<_> = RateId::list_ids(own).into_iter().map(take_state).collect();
        spare.retain(|(id, _)| has_plans && states.iter().all(|(own_id, _)| own_id != id));
        states.extend(spare);
        Self { is_single, has_plans, states: Mutex::new(states) }
    }

    pub fn collect_states(&self) -> Vec<(RateId, Arc<RateState>)> {
        lock_mutex(&self.states).clone()
    }

    pub fn visit_stores(&self, visit: impl FnMut(&LocalStore)) {
        self.collect_states().iter().filter_map(|(_, state)| state.local.get()).for_each(visit);
    }

    pub fn visit_tables(&self, mut visit: impl FnMut(&Table)) {
        self.visit_stores(|store| {
            if let LocalStore::Keyed(table) = store {
                visit(table);
            }
        });
    }

    /// The state that takes over a saved rate's, as in a reload. `was_single` is as `is_single`.
    pub fn find_successor(&self, id: RateId, was_single: bool) -> Option<Arc<RateState>> {
        let states = self.collect_states();
        let id = if was_single && self.is_single { states[0].0 } else { id };
        let is_needed = self.has_plans || states.iter().any(|(known_id, _)| *known_id == id);
        is_needed.then(|| self.open_state(id, id.rank))
    }

    /// The state for the rate at `position` in its plan.
    pub fn open_state(&self, id: RateId, position: usize) -> Arc<RateState> {
        let mut states = lock_mutex(&self.states);
        let find_index = |id| states.iter().position(|(known_id, _)| *known_id == id);
        let id = match find_index(id) {
            None if states.len() >= MAX_PERIOD_COUNT => RateId { period: 0, rank: position },
            _ => id,
        };
        let index = find_index(id).unwrap_or_else(|| {
            states.push((id, Arc::default()));
            states.len() - 1
        });
        Arc::clone(&states[index].1)
    }
}
