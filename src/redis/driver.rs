//! The runtime of every connection. It has a thread of its own, so that connections work whichever
//! runtime made the first call, and while a caller's runtime is blocked.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tracing::instrument::WithSubscriber;

/// Tells the process that made it from a forked child, which has none of its threads.
#[derive(Clone, Default)]
pub struct ProcessId(forkguard::Guard);

impl ProcessId {
    #[inline]
    pub fn is_current(&self) -> bool {
        !self.0.clone().detected_fork()
    }
}

struct Driver {
    process: ProcessId,
    runtime: Handle,
    /// Dropping it ends the thread.
    _shutdown: tokio::sync::oneshot::Sender<()>,
}

fn start_driver() -> Driver {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("the OS provides a poller");
    let (handle, (shutdown, receiver)) =
        (runtime.handle().clone(), tokio::sync::oneshot::channel());
    let thread = std::thread::Builder::new().name("atomic-limiter-redis".into());
    thread.spawn(move || runtime.block_on(receiver)).expect("the OS provides a thread");
    Driver { process: ProcessId::default(), runtime: handle, _shutdown: shutdown }
}

/// The value of `cell` that this process made. A parent's is leaked, since it shares its sockets.
#[inline]
pub fn load_per_process<T>(
    cell: &ArcSwapOption<T>,
    get_process: impl Fn(&T) -> &ProcessId,
    create: impl Fn() -> T,
) -> arc_swap::Guard<Option<Arc<T>>> {
    loop {
        let current = cell.load();
        if current.as_deref().is_some_and(|value| get_process(value).is_current()) {
            return current;
        }
        std::mem::forget(current.clone());
        cell.compare_and_swap(&current, Some(Arc::new(create())));
    }
}

/// The task logs to the caller's subscriber.
pub fn spawn_task<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    static DRIVER: ArcSwapOption<Driver> = ArcSwapOption::const_empty();
    let driver = load_per_process(&DRIVER, |driver| &driver.process, start_driver);
    driver.as_ref().expect("it is loaded").runtime.spawn(task.with_current_subscriber())
}
