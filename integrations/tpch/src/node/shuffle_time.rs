//! Measures the time that tasks spend in shuffle operators, in the same way for both engines.
//!
//! Ballista's own metrics omit its writer's encoding and compression, so this times the operators from outside:
//!
//! - A reader, from each request for a batch until that batch is returned.
//! - A writer, whenever it is not waiting for its input, until its task ends.
//!
//! Work that either engine does on other threads while the task computes is not counted. The timers are inserted
//! when a plan is decoded, which leaves the stock executor its own engine.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ballista_core::execution_plans::{
    RangeShuffleReaderExec, ShuffleReaderExec, ShuffleWriterExec, SortShuffleWriterExec,
};
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
    SendableRecordBatchStream,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::{Stream, StreamExt};
use parking_lot::Mutex;

static SHUFFLE_NANOSECONDS: AtomicU64 = AtomicU64::new(0);

/// Returns the total for this process.
pub(super) fn get_shuffle_time() -> Duration {
    Duration::from_nanos(SHUFFLE_NANOSECONDS.load(Relaxed))
}

/// Ballista's codec, which also puts a timer above each shuffle reader and below each shuffle writer.
#[derive(Debug, Default)]
pub(super) struct TimingCodec(BallistaPhysicalExtensionCodec);

impl PhysicalExtensionCodec for TimingCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = self.0.try_decode(bytes, inputs, context, converter)?;
        if plan.is::<ShuffleReaderExec>() || plan.is::<RangeShuffleReaderExec>() {
            return Ok(TimerExec::wrap(plan, Subject::Input));
        }
        if plan.is::<ShuffleWriterExec>() || plan.is::<SortShuffleWriterExec>() {
            let wrap_input = |input| Ok(Transformed::yes(TimerExec::wrap(input, Subject::Consumer)));
            return Ok(plan.map_children(wrap_input)?.data);
        }
        Ok(plan)
    }

    fn try_encode(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        self.0.try_encode(plan, bytes, converter)
    }
}

/// The operator that a [`TimerExec`] times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Subject {
    Input,
    Consumer,
}

/// Runs while at least one partition of an operator is active, so that concurrent waits count once.
#[derive(Debug, Default)]
struct Timer {
    active_count: usize,
    started_at: Option<Instant>,
    finished_count: usize,
}

impl Timer {
    fn enter(&mut self) {
        self.active_count += 1;
        self.started_at.get_or_insert_with(Instant::now);
    }

    fn exit(&mut self) {
        self.active_count -= 1;
        if self.active_count == 0 {
            self.record_interval();
        }
    }

    fn record_interval(&mut self) {
        if let Some(started_at) = self.started_at.take() {
            SHUFFLE_NANOSECONDS.fetch_add(started_at.elapsed().as_nanos() as u64, Relaxed);
        }
    }
}

impl Drop for Timer {
    /// Ends a writer's last interval. A plan is dropped when its task ends.
    fn drop(&mut self) {
        self.record_interval();
    }
}

#[derive(Debug)]
struct TimerExec {
    input: Arc<dyn ExecutionPlan>,
    subject: Subject,
    timer: Arc<Mutex<Timer>>,
}

impl TimerExec {
    fn wrap(input: Arc<dyn ExecutionPlan>, subject: Subject) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { input, subject, timer: Arc::default() })
    }
}

impl ExecutionPlan for TimerExec {
    fn name(&self) -> &str {
        "TimerExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::wrap(children[0].clone(), self.subject))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut activity = Activity { timer: self.timer.clone(), is_active: false };
        activity.set_active(self.subject == Subject::Input);
        let input = self.input.execute(partition, context)?;
        activity.set_active(false);
        let partition_count = self.input.output_partitioning().partition_count();
        let stream = TimedStream { input, subject: self.subject, activity, partition_count };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream)))
    }
}

impl DisplayAs for TimerExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Whether one partition of the timed operator is active.
struct Activity {
    timer: Arc<Mutex<Timer>>,
    is_active: bool,
}

impl Activity {
    fn set_active(&mut self, is_active: bool) {
        match (std::mem::replace(&mut self.is_active, is_active), is_active) {
            (false, true) => self.timer.lock().enter(),
            (true, false) => self.timer.lock().exit(),
            _ => {}
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.set_active(false);
    }
}

struct TimedStream {
    input: SendableRecordBatchStream,
    subject: Subject,
    activity: Activity,
    partition_count: usize,
}

impl Stream for TimedStream {
    type Item = Result<RecordBatch>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        this.activity.set_active(this.subject == Subject::Input);
        let item = ready!(this.input.poll_next_unpin(cx));
        this.activity.set_active(this.subject == Subject::Consumer && item.is_some());
        if this.subject == Subject::Consumer && item.is_none() {
            let mut timer = this.activity.timer.lock();
            timer.finished_count += 1;
            if timer.finished_count == this.partition_count {
                timer.enter();
            }
        }
        Poll::Ready(item)
    }
}
