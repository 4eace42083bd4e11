//! Invalid flags of the clean-up.

use tempfile::TempDir;

use crate::create_launch;

#[test]
fn invalid_flags_stop_start_up() {
    let root = TempDir::new().unwrap();
    let cases = [
        ("--cluster-manager mesos", 2, "possible values"),
        ("--app-idle-timeout soon", 2, "expected a duration"),
        ("--cluster-manager standalone", 2, "--master-url"),
        ("--master-url http://127.0.0.1:1", 2, "--cluster-manager standalone"),
        ("--cluster-manager standalone --master-url spark://127.0.0.1:1", 2, "the Master's web UI"),
        (
            "--cluster-manager standalone --master-url http://user:password@127.0.0.1:1",
            2,
            "without credentials",
        ),
        ("--kubernetes-namespace spark", 2, "--cluster-manager kubernetes"),
        ("--cluster-manager kubernetes --kubernetes-namespace ../nodes", 2, "letters, digits and hyphens"),
        ("--cluster-manager kubernetes --kubeconfig /dev/null/config", 1, "cannot use --kubeconfig"),
        ("--cluster-manager kubernetes", 1, "outside a pod, pass --kubeconfig"),
    ];
    for (flags, code, expected) in cases {
        // If the test itself runs in a pod, these hide its API server.
        let launch = create_launch(root.path())
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env("KUBERNETES_SERVICE_PORT", "");
        let failure = launch.args(flags.split(' ')).expect_startup_failure();
        assert_eq!(failure.code, Some(code), "{flags}: {}", failure.log);
        assert!(failure.log.contains(expected), "{flags}: {}", failure.log);
    }
}
