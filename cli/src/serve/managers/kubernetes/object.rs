//! The fields of Spark's pods and ConfigMaps that show whether an application runs.
//!
//! A complete `Pod` takes kilobytes, and the cache holds every driver in the cluster.

use serde::Deserialize;

/// The name of the driver's container, unless a pod template sets another.
const DRIVER_CONTAINER_NAME: &str = "spark-kubernetes-driver";

/// A pod or a ConfigMap. The latter has only `metadata`.
#[derive(Clone, Deserialize)]
pub(super) struct Object {
    pub(super) metadata: Metadata,
    #[serde(default)]
    spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) uid: String,
    pub(super) namespace: String,
    pub(super) resource_version: String,
    deletion_timestamp: Option<String>,
    #[serde(default)]
    labels: Labels,
    #[serde(default)]
    owner_references: Vec<OwnerReference>,
}

#[derive(Clone, Default, Deserialize)]
struct Labels {
    #[serde(rename = "spark-app-selector")]
    app: Option<String>,
    #[serde(rename = "spark-role")]
    role: Option<String>,
}

#[derive(Clone, Deserialize)]
pub(super) struct OwnerReference {
    kind: String,
    pub(super) name: String,
    pub(super) uid: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodSpec {
    restart_policy: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Deserialize)]
struct ContainerStatus {
    name: String,
    #[serde(default)]
    state: ContainerState,
}

#[derive(Clone, Default, Deserialize)]
struct ContainerState {
    terminated: Option<serde::de::IgnoredAny>,
}

impl Object {
    pub(super) fn app(&self) -> Option<&str> {
        self.metadata.labels.app.as_deref()
    }

    pub(super) fn is_driver(&self) -> bool {
        self.metadata.labels.role.as_deref() == Some("driver")
    }

    /// The pod in which the driver runs, if Spark was told its name.
    pub(super) fn find_owner_pod(&self) -> Option<&OwnerReference> {
        self.metadata.owner_references.iter().find(|owner| owner.kind == "Pod")
    }

    /// Returns whether the driver in this pod has exited for good. A sidecar can keep such a pod running.
    pub(super) fn has_driver_exited(&self) -> bool {
        let is_never_restarted = self.spec.restart_policy.as_deref() == Some("Never");
        matches!(&*self.status.phase, "Succeeded" | "Failed")
            || is_never_restarted
                && self.iter_terminated_containers().any(|name| name == DRIVER_CONTAINER_NAME)
    }

    /// A pod on a lost node stays in the phase `Running`, but is marked for deletion.
    pub(super) fn is_running(&self) -> bool {
        self.status.phase == "Running"
            && self.metadata.deletion_timestamp.is_none()
            && self.iter_terminated_containers().next().is_none()
    }

    fn iter_terminated_containers(&self) -> impl Iterator<Item = &str> {
        let containers = self.status.container_statuses.iter();
        containers.filter(|container| container.state.terminated.is_some()).map(|container| &*container.name)
    }
}
