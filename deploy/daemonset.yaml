# One service on each node, for the applications of this namespace. See docs/cluster-managers.md for the Secret,
# the image and the executors' settings.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: croupier
---
# The service reads Spark's pods and ConfigMaps to learn when an application has ended.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: croupier
rules:
  - apiGroups: [""]
    resources: [pods, configmaps]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: croupier
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: croupier
subjects:
  - kind: ServiceAccount
    name: croupier
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: croupier
  labels:
    app.kubernetes.io/name: croupier
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: croupier
  # Pulling an image can outlast Spark's retries, so pods are replaced only when you delete them.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: croupier
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7338"
        prometheus.io/path: /metrics
    spec:
      # An executor connects to the service at its own address.
      hostNetwork: true
      serviceAccountName: croupier
      # Longer than --drain-timeout, and short enough for a restart within Spark's 15 seconds of retries.
      terminationGracePeriodSeconds: 8
      initContainers:
        # The kubelet creates the directory as root.
        - name: own-directory
          image: croupier:0.1.0
          command: [chown, "185:185", /var/lib/spark-local]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [CHOWN]
          volumeMounts:
            - name: spark-local
              mountPath: /var/lib/spark-local
      containers:
        - name: croupier
          image: croupier:0.1.0
          args:
            - serve
            - --root=/var/lib/spark-local
            - --host=0.0.0.0
            # For Prometheus and the probes. PUT and DELETE require the secret.
            - --admin-host=0.0.0.0
            - --cluster-manager=kubernetes
            - --kubernetes-namespace=$(POD_NAMESPACE)
            - --log-format=json
            - --conf=spark.authenticate=true
            - --conf=spark.authenticate.secret.file=/etc/spark-auth/secret
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - name: shuffle
              containerPort: 7337
            - name: admin
              containerPort: 7338
          # /livez checks no disk: a restart would not repair one, and would interrupt reads from the others.
          livenessProbe:
            httpGet:
              port: admin
              path: /livez
            timeoutSeconds: 10
            failureThreshold: 6
          # Marks a node with a failed disk. It restarts nothing, and executors connect regardless.
          readinessProbe:
            httpGet:
              port: admin
              path: /healthz
            timeoutSeconds: 10
          # No memory limit: the page cache of files that the service reads would count against it.
          resources:
            requests:
              cpu: 250m
              memory: 192Mi
          securityContext:
            runAsUser: 185
            runAsGroup: 185
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            # At the path that executors use, since they register it.
            - name: spark-local
              mountPath: /var/lib/spark-local
            - name: spark-auth
              mountPath: /etc/spark-auth
              readOnly: true
      volumes:
        - name: spark-local
          hostPath:
            path: /var/lib/spark-local
            type: DirectoryOrCreate
        - name: spark-auth
          secret:
            secretName: spark-auth
