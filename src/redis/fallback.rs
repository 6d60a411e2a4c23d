//! The in-process limiter that decides during an outage.

use std::any::Any;
use std::sync::{Arc, Mutex};

use super::router::{RecoveryListener, Router};
use crate::algorithm::Debt;
use crate::keyed::KeyedLimiter;
use crate::limiter::limit::Limit;
use crate::policy::Policy;
use crate::store::{MAX_MEMBERS, create_state_id};
use crate::sync::lock_mutex;

pub struct FallbackStore {
    pub id: u64,
    /// A `KeyedLimiter<Vec<u8>, P>`.
    limiter: Box<dyn Any + Send + Sync>,
}

/// What a key starts from in the fallback: each member's debt, and the pause. Times are relative.
pub struct FallbackSeed {
    pub debts: [Debt; MAX_MEMBERS],
    pub paused_for: u64,
}

/// A policy of any type. All that one backend is given have the same type.
pub trait FallbackPolicy: Send + Sync {
    fn create_store(&self, max_keys: Option<usize>) -> FallbackStore;

    fn with_backend(
        &self,
        store: &FallbackStore,
        key: &[u8],
        seed: Option<FallbackSeed>,
        operation: &mut dyn FnMut(&dyn Limit),
    );

    fn reset_key(&self, store: &FallbackStore, key: &[u8]);
}

fn get_limiter<P: Policy>(store: &FallbackStore) -> &KeyedLimiter<Vec<u8>, P> {
    store.limiter.downcast_ref().expect("a backend's policies have one type")
}

impl<P: Policy> FallbackPolicy for P {
    fn create_store(&self, max_keys: Option<usize>) -> FallbackStore {
        let limiter = KeyedLimiter::<Vec<u8>, P>::new(*self).with_optional_max_keys(max_keys);
        FallbackStore { id: create_state_id(), limiter: Box::new(limiter) }
    }

    fn with_backend(
        &self,
        store: &FallbackStore,
        key: &[u8],
        seed: Option<FallbackSeed>,
        operation: &mut dyn FnMut(&dyn Limit),
    ) {
        let handle = get_limiter::<P>(store).select_key(key).with_policy(*self);
        if let Some(FallbackSeed { debts, paused_for }) = seed {
            handle.replace_state(debts, paused_for);
        }
        operation(&handle);
    }

    fn reset_key(&self, store: &FallbackStore, key: &[u8]) {
        get_limiter::<P>(store).reset(key);
    }
}

/// Made by the first decision of an outage, and dropped at its end.
#[derive(Default)]
pub struct FallbackCell {
    store: Mutex<Option<Arc<FallbackStore>>>,
    /// Held while a key is started from its cached state, so that no racing caller overtakes that.
    pub seeding: Mutex<()>,
}

impl FallbackCell {
    pub fn get_store(&self) -> Option<Arc<FallbackStore>> {
        lock_mutex(&self.store).clone()
    }

    pub fn open_store(
        self: &Arc<Self>,
        router: &Router,
        create: impl FnOnce() -> FallbackStore,
    ) -> Arc<FallbackStore> {
        Arc::clone(lock_mutex(&self.store).get_or_insert_with(|| {
            router.add_listener(Arc::<Self>::downgrade(self));
            Arc::new(create())
        }))
    }
}

impl RecoveryListener for FallbackCell {
    fn handle_recovery(&self) {
        let _dropped_after_the_lock = lock_mutex(&self.store).take();
    }
}
