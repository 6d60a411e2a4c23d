//! Sends each call to the client of its node, and learns a cluster's slots.

use std::sync::Arc;
use std::time::Duration;

use ::redis::{RedisError, Value};
use arc_swap::ArcSwapOption;
use futures_util::future::select_ok;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::connection::Target;
use super::driver::{ProcessId, load_per_process};
use super::error::ConnectionError;
use super::health::Health;
use super::keys::{SLOT_COUNT, compute_slot};
use super::node::NodeClient;
use super::queued::{CallOutcome, Delivery, QueuedCall};
use super::url::NodeAddress;

/// How long to wait while a slot is being moved.
const REDIRECT_DELAY: Duration = Duration::from_millis(10);

/// A redirect corrects its own slot, so the others are asked for no more often than this.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(150);

pub struct Router {
    pub target: Target,
    pub health: Health,
    /// Set by the first call. After that, only the driver's thread replaces it.
    routes: ArcSwapOption<Routes>,
}

#[derive(Clone)]
struct Routes {
    process: ProcessId,
    /// The first connects to any seed.
    clients: Vec<Arc<NodeClient>>,
    /// The index of each slot's client. It is empty unless the server is a cluster.
    slots: Vec<u16>,
    /// When the slots were last asked for. Its lock keeps queries apart.
    refreshed_at: Arc<tokio::sync::Mutex<Option<Instant>>>,
}

impl Routes {
    fn get_client(&self, slot: Option<u16>) -> &Arc<NodeClient> {
        let index = slot.and_then(|slot| self.slots.get(usize::from(slot)));
        &self.clients[index.map_or(0, |index| usize::from(*index))]
    }

    fn find_client(&self, address: &NodeAddress) -> Option<usize> {
        self.clients.iter().position(|client| client.node.address.as_ref() == Some(address))
    }

    /// The index of the node's client, which is taken from `known` if that has one.
    fn open_client(&mut self, router: &Arc<Router>, known: &Self, address: NodeAddress) -> u16 {
        let index = self.find_client(&address).unwrap_or_else(|| {
            self.clients.push(match known.find_client(&address) {
                Some(index) => Arc::clone(&known.clients[index]),
                None => NodeClient::spawn_client(router, Some(address)),
            });
            self.clients.len() - 1
        });
        index as u16
    }
}

impl Router {
    pub fn new(target: Target) -> Arc<Self> {
        Arc::new(Self { target, health: Health::new(), routes: ArcSwapOption::empty() })
    }

    fn with_routes<T>(self: &Arc<Self>, operation: impl FnOnce(&Arc<Routes>) -> T) -> T {
        let create_routes = || Routes {
            process: ProcessId::default(),
            clients: vec![NodeClient::spawn_client(self, None)],
            slots: Vec::new(),
            refreshed_at: Arc::default(),
        };
        let routes = load_per_process(&self.routes, |routes| &routes.process, create_routes);
        operation(routes.as_ref().expect("it is loaded"))
    }

    pub fn is_cluster(&self) -> bool {
        self.routes.load().as_ref().is_some_and(|routes| !routes.slots.is_empty())
    }

    pub fn is_node_down(self: &Arc<Self>, key: &[u8]) -> bool {
        self.with_routes(|routes| {
            routes.get_client((!routes.slots.is_empty()).then(|| compute_slot(key))).node.is_down()
        })
    }

    /// One slot of each of a cluster's nodes.
    pub fn list_node_slots(self: &Arc<Self>) -> Vec<u16> {
        self.with_routes(|routes| {
            let find_slot =
                |index| routes.slots.iter().position(|owner| usize::from(*owner) == index);
            (0..routes.clients.len()).filter_map(find_slot).map(|slot| slot as u16).collect()
        })
    }

    pub fn is_degraded(&self) -> bool {
        self.has_outage() || self.health.is_degraded()
    }

    pub fn has_outage(&self) -> bool {
        self.routes.load().as_ref().is_some_and(|routes| {
            let has_slots = |index| routes.slots.is_empty() || routes.slots.contains(&index);
            let mut clients = routes.clients.iter().zip(0..);
            routes.process.is_current()
                && clients.any(|(client, index)| client.node.is_down() && has_slots(index))
        })
    }

    pub fn submit_call(self: &Arc<Self>, mut queued: QueuedCall) {
        if let Target::Given(_, runtime) = &self.target
            && runtime.get().is_none()
            && let Ok(current) = Handle::try_current()
        {
            runtime.get_or_init(|| current);
        }
        self.with_routes(|routes| {
            if !routes.slots.is_empty() {
                let Some(slot) = queued.call.compute_slot() else {
                    return queued.finish_call(CallOutcome::NeedsSplit);
                };
                queued.slot = Some(slot);
                // A legacy key in another slot has been read by its own call.
                for other_keys in
                    queued.call.members.iter_mut().filter_map(|member| member.other_keys.as_mut())
                {
                    other_keys.legacy.take_if(|key| compute_slot(key) != slot);
                }
            }
            routes.get_client(queued.slot).enqueue_call(queued);
        });
    }

    /// Follows a MOVED, ASK, TRYAGAIN or CROSSSLOT, for as long as the calls may be sent.
    pub async fn redirect_calls(self: Arc<Self>, calls: Vec<QueuedCall>, error: RedisError) {
        let (is_asking, timeout) = (error.code() == Some("ASK"), calls[0].settings.timeout);
        let is_migrating = is_asking || error.code() == Some("TRYAGAIN");
        let mut failure = None;
        if !self.is_cluster() {
            let deadline = calls[0].get_send_deadline();
            let result = tokio::time::timeout_at(deadline, self.refresh_slots(timeout)).await;
            failure = result.ok().and_then(Result::err);
        } else if !is_migrating {
            let router = Arc::clone(&self);
            tokio::spawn(async move { router.refresh_slots(timeout).await });
        }
        if calls[0].delivery != Delivery::Batched && !is_asking {
            tokio::time::sleep(REDIRECT_DELAY).await;
        }
        let destination = error.redirect_node().and_then(|(address, slot)| {
            let (host, port) = address.rsplit_once(':')?;
            Some(self.add_route((host.into(), port.parse().ok()?), (!is_asking).then_some(slot)))
        });
        for mut queued in calls {
            if failure.is_some() || Instant::now() + REDIRECT_DELAY > queued.get_send_deadline() {
                queued.fail_call(
                    failure.clone().unwrap_or_else(|| ConnectionError::from_redis(&error)),
                );
                continue;
            }
            if is_migrating && queued.delivery != Delivery::Batched && !is_asking {
                // These keys rarely exist, and the call would wait for the whole migration.
                queued.call.members.iter_mut().for_each(|member| member.other_keys = None);
            }
            match destination.as_ref().filter(|_| is_asking && queued.slot.is_some()) {
                Some(client) => client.enqueue_call(queued.with_delivery(Delivery::Asking)),
                None if is_migrating => self.submit_call(queued.with_delivery(Delivery::Alone)),
                None => self.submit_call(queued.with_delivery(Delivery::Batched)),
            }
        }
    }

    /// The client of a node, which from now on has `slot`.
    fn add_route(self: &Arc<Self>, address: NodeAddress, slot: Option<u16>) -> Arc<NodeClient> {
        let known = self.with_routes(Arc::clone);
        if let (Some(index), None) = (known.find_client(&address), slot) {
            return Arc::clone(&known.clients[index]);
        }
        let mut routes = Routes::clone(&known);
        let index = routes.open_client(self, &known, address);
        if let Some(owner) = slot.and_then(|slot| routes.slots.get_mut(usize::from(slot))) {
            *owner = index;
        }
        let client = Arc::clone(&routes.clients[usize::from(index)]);
        self.routes.store(Some(Arc::new(routes)));
        client
    }

    /// Asks the seeds and the known nodes for the slots, and takes the first answer.
    pub async fn refresh_slots(self: &Arc<Self>, timeout: Duration) -> Result<(), ConnectionError> {
        let known = self.with_routes(Arc::clone);
        let mut refreshed_at = known.refreshed_at.lock().await;
        if self.is_cluster()
            && refreshed_at.is_some_and(|time| time.elapsed() < MIN_REFRESH_INTERVAL)
        {
            return Ok(());
        }
        let query_node = |client: &Arc<NodeClient>| {
            let address = client.node.address.clone();
            Box::pin(async move {
                let connection = self.target.open_connection(address.as_ref()).await?;
                match connection.send_command(::redis::cmd("CLUSTER").arg("SLOTS"), false).await {
                    Err(error) if error.code().is_none() => {
                        Err(ConnectionError::from_redis(&error))
                    }
                    reply => Ok(reply),
                }
            })
        };
        let answering = known.clients[1..].iter().filter(|client| !client.node.is_down());
        let queries = select_ok(answering.take(3).chain([&known.clients[0]]).map(query_node));
        let start = Instant::now();
        let reply = self.target.limit_time(3 * timeout, || start, queries).await;
        *refreshed_at = Some(Instant::now());
        match reply??.0.and_then(|reply| Ok(::redis::from_redis_value::<Vec<Vec<Value>>>(reply)?)) {
            Ok(ranges) => self.replace_slots(&ranges),
            Err(error) if !self.is_cluster() => {
                tracing::warn!(%error, "Redis enforces slots but refuses CLUSTER SLOTS, so only redirects show their nodes");
                self.replace_slots(&[]);
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// A slot that is in none of `ranges` goes to a seed.
    fn replace_slots(self: &Arc<Self>, ranges: &[Vec<Value>]) {
        use ::redis::from_redis_value_ref as parse_value;
        let known = self.with_routes(Arc::clone);
        let (clients, slots) = (known.clients[..1].to_vec(), vec![0; SLOT_COUNT]);
        let mut routes = Routes { clients, slots, ..Routes::clone(&known) };
        let mut add_range = |range: &Vec<Value>| {
            let [first, last, Value::Array(primary), ..] = &range[..] else { return None };
            let host: Option<String> = parse_value(primary.first()?).ok()?;
            let address = (host.unwrap_or_default(), parse_value(primary.get(1)?).ok()?);
            let index = routes.open_client(self, &known, address);
            let slots = parse_value::<usize>(first).ok()?..=parse_value(last).ok()?;
            routes.slots.get_mut(slots).map(|owners| owners.fill(index))
        };
        ranges.iter().for_each(|range| _ = add_range(range));
        self.routes.store(Some(Arc::new(routes)));
    }
}
