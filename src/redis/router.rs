//! Sends each call to the client of its node, and learns a cluster's slots.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};
use std::time::Duration;

use ::redis::{RedisResult, Value};
use arc_swap::ArcSwap;
use futures_util::future::select_ok;
use tokio::runtime::Handle;

use super::batch::{NodeClient, QueuedCall};
use super::connection::{NodeAddress, Target};
use super::keys::compute_slot;
use crate::sync::lock_mutex;

/// The runtime of every client. It has a thread of its own, so that connections work whichever
/// runtime made the first call, and while a caller's runtime is blocked.
pub static DRIVER: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("the OS provides a poller");
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("atomic-limiter-redis".into());
    thread
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .expect("the OS provides a thread");
    handle
});

/// Is told when no client is down any more.
pub trait RecoveryListener: Send + Sync {
    fn handle_recovery(&self);
}

pub struct Router {
    pub target: Target,
    /// Serves everything until the server turns out to be a cluster, and slots with no node after that.
    seed_client: OnceLock<Arc<NodeClient>>,
    /// Each range of slots by its last slot, in order. It is empty unless the server is a cluster.
    slot_ranges: ArcSwap<Vec<(u16, Arc<NodeClient>)>>,
    listeners: Mutex<Vec<Weak<dyn RecoveryListener>>>,
    pub has_reported_foreign_key: AtomicBool,
}

impl Router {
    pub fn new(target: Target) -> Arc<Self> {
        Arc::new(Self {
            target,
            seed_client: OnceLock::new(),
            slot_ranges: ArcSwap::default(),
            listeners: Mutex::default(),
            has_reported_foreign_key: AtomicBool::new(false),
        })
    }

    pub fn is_cluster(&self) -> bool {
        !self.slot_ranges.load().is_empty()
    }

    pub fn is_degraded(&self) -> bool {
        let ranges = self.slot_ranges.load();
        let seed_client = self.seed_client.get().filter(|_| ranges.is_empty());
        seed_client
            .into_iter()
            .chain(ranges.iter().map(|(_, client)| client))
            .any(|client| client.is_down.load(Relaxed))
    }

    /// Dropping the call tells its caller that Redis is unavailable.
    pub fn submit_call(self: &Arc<Self>, mut queued: QueuedCall) {
        if let (Target::Given(_, runtime), Ok(current)) = (&self.target, Handle::try_current()) {
            runtime.get_or_init(|| current);
        }
        let ranges = self.slot_ranges.load();
        let client = if ranges.is_empty() {
            self.seed_client.get_or_init(|| NodeClient::spawn_client(self, None))
        } else {
            let mut slots = queued.call.members.iter().map(|member| compute_slot(&member.key));
            let slot = slots.next().unwrap_or(0);
            if slots.any(|other| other != slot) {
                return queued.request_split();
            }
            queued.slot = Some(slot);
            // A legacy key in another slot has been read by its own call.
            queued
                .call
                .members
                .iter_mut()
                .for_each(|member| _ = member.legacy_key.take_if(|key| compute_slot(key) != slot));
            &ranges
                [ranges.partition_point(|(last_slot, _)| *last_slot < slot).min(ranges.len() - 1)]
            .1
        };
        client.enqueue_call(queued);
    }

    /// Asks the seeds and the known nodes for the slots, and takes the first answer.
    pub async fn refresh_slots(self: &Arc<Self>, timeout: Duration) -> RedisResult<()> {
        let known = self.slot_ranges.load_full();
        let mut nodes: Vec<_> = known
            .iter()
            .filter(|(_, client)| !client.is_down.load(Relaxed))
            .map(|(_, client)| client.node.as_ref())
            .collect();
        nodes.dedup();
        let query_node = |node| {
            Box::pin(async move {
                self.target
                    .open_connection(node)
                    .await?
                    .send_command(::redis::cmd("CLUSTER").arg("SLOTS"))
                    .await
            })
        };
        let queries = select_ok(nodes.into_iter().take(3).chain([None]).map(query_node));
        let (reply, _) = self.target.limit_time(timeout, queries).await?;
        let known = self.slot_ranges.load_full();
        let mut ranges: Vec<(u16, Arc<NodeClient>)> = Vec::new();
        for range in ::redis::from_redis_value::<Vec<Vec<Value>>>(reply)? {
            let [_, last_slot, Value::Array(primary), ..] = &range[..] else { continue };
            let [host, port, ..] = &primary[..] else { continue };
            let host = ::redis::from_redis_value_ref::<Option<String>>(host)?.unwrap_or_default();
            let node: Option<NodeAddress> = Some((host, ::redis::from_redis_value_ref(port)?));
            let client = ranges
                .iter()
                .chain(known.iter())
                .map(|(_, client)| client)
                .find(|client| client.node == node)
                .cloned();
            ranges.push((
                ::redis::from_redis_value_ref(last_slot)?,
                client.unwrap_or_else(|| NodeClient::spawn_client(self, node)),
            ));
        }
        ranges.sort_unstable_by_key(|(last_slot, _)| *last_slot);
        if !ranges.is_empty() {
            self.slot_ranges.store(Arc::new(ranges));
        }
        Ok(())
    }

    pub fn add_listener(&self, listener: Weak<dyn RecoveryListener>) {
        let mut listeners = lock_mutex(&self.listeners);
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
    }

    pub fn report_recovery(&self) {
        if !self.is_degraded() {
            let listeners = std::mem::take(&mut *lock_mutex(&self.listeners));
            listeners
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|listener| listener.handle_recovery());
        }
    }
}
