//! The in-process limiter that decides during an outage.

use std::sync::{Arc, Mutex};

use crate::algorithm::Debt;
use crate::keyed::KeyedLimiter;
use crate::limiter::limit::Limit;
use crate::policy::AnyPolicy;
use crate::store::{MAX_MEMBERS, create_state_id};
use crate::sync::lock_mutex;

/// What a key starts from in the fallback: each member's debt, and the pause. Times are relative.
pub struct FallbackSeed {
    pub debts: [Debt; MAX_MEMBERS],
    pub paused_for: u64,
}

pub struct FallbackStore {
    pub id: u64,
    limiter: FallbackLimiter,
}

/// Declares a limiter for each count of members, which is the same for all of a backend's policies.
macro_rules! declare_limiters {
    ($($variant:ident: [$($member:ident),+] => $type:ty),+) => {
        #[allow(unused_parens)]
        enum FallbackLimiter {
            $($variant(KeyedLimiter<Vec<u8>, $type>),)+
        }

        #[allow(unused_parens)]
        impl FallbackStore {
            pub fn new(policies: &[AnyPolicy], max_keys: Option<usize>) -> Self {
                let limiter = match *policies {
                    $([$($member),+] => FallbackLimiter::$variant(KeyedLimiter::new(($($member),+)).with_optional_max_keys(max_keys)),)+
                    _ => unreachable!("a policy has one to four members"),
                };
                Self { id: create_state_id(), limiter }
            }

            pub fn with_key<T>(&self, key: &[u8], policies: &[AnyPolicy], seed: Option<FallbackSeed>, operation: impl FnOnce(&dyn Limit) -> T) -> T {
                match (&self.limiter, policies) {
                    $((FallbackLimiter::$variant(limiter), &[$($member),+]) => {
                        let handle = limiter.select_key(key).with_policy(($($member),+));
                        if let Some(FallbackSeed { debts, paused_for }) = seed {
                            handle.replace_state(debts, paused_for);
                        }
                        operation(&handle)
                    })+
                    _ => unreachable!("a backend's policies have one count of members"),
                }
            }

            pub fn reset_key(&self, key: &[u8]) {
                match &self.limiter {
                    $(FallbackLimiter::$variant(limiter) => limiter.reset(key),)+
                }
            }
        }
    };
}

declare_limiters!(
    One: [first] => AnyPolicy,
    Two: [first, second] => (AnyPolicy, AnyPolicy),
    Three: [first, second, third] => (AnyPolicy, AnyPolicy, AnyPolicy),
    Four: [first, second, third, fourth] => (AnyPolicy, AnyPolicy, AnyPolicy, AnyPolicy)
);

/// Made by the first decision that needs it, and dropped when Redis knows what it has granted.
#[derive(Default)]
pub struct FallbackCell(Mutex<(Option<Arc<FallbackStore>>, u64)>);

impl FallbackCell {
    pub fn get_store(&self) -> Option<Arc<FallbackStore>> {
        lock_mutex(&self.0).0.clone()
    }

    pub fn get_use_count(&self) -> u64 {
        lock_mutex(&self.0).1
    }

    pub fn open_store(&self, create: impl FnOnce() -> FallbackStore) -> Arc<FallbackStore> {
        let (store, use_count) = &mut *lock_mutex(&self.0);
        *use_count += 1;
        Arc::clone(store.get_or_insert_with(|| Arc::new(create())))
    }

    /// Drops the store, unless it has been opened since it had this count.
    pub fn close_store(&self, use_count: u64) -> bool {
        let mut cell = lock_mutex(&self.0);
        let closed = if cell.1 == use_count { cell.0.take() } else { None };
        drop(cell);
        closed.is_some()
    }
}
