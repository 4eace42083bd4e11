# For spark.kubernetes.executor.podTemplateFile: executors share the node's address and the service's directory.
apiVersion: v1
kind: Pod
spec:
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  containers:
    - name: executor
      volumeMounts:
        # Spark takes volumes named spark-local-dir-* as its local directories.
        - name: spark-local-dir-1
          mountPath: /var/lib/spark-local
  volumes:
    - name: spark-local-dir-1
      hostPath:
        path: /var/lib/spark-local
        type: Directory
