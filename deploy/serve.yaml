# Serves a job's model, and keeps up with it. docs/serving.md has the steps, which first make the
# Secret `scores`. Change the image, the claim and --model to your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scores
spec:
  replicas: 2
  strategy:
    # A pod ends only once its successor has loaded the model.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: scores}
  template:
    metadata:
      labels: {app.kubernetes.io/name: scores}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: gradhive-worker:dev
          command: [gradhive, serve]
          args:
            - --model=/shared/job
            - --follow
            - --num-workers=1
            - --host=0.0.0.0
            - --port=8080
            - --tls-dir=/credentials
          env:
            - name: GRADHIVE_TOKEN
              valueFrom:
                secretKeyRef: {name: scores, key: token}
          ports:
            - {name: https, containerPort: 8080}
          resources:
            # Allow a core for each worker. Memory beyond theirs keeps the model's rows cached.
            requests: {cpu: 250m, memory: 512Mi}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /v2/health/ready}
            periodSeconds: 2
            timeoutSeconds: 5
          # It answers this while it loads, so a large model needs no longer delay.
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /v2/health/live}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Nodes go on sending new connections to a pod for a moment after it has been told to end.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared, readOnly: true}
            - {name: credentials, mountPath: /credentials, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}
        - name: credentials
          secret: {secretName: scores}
        # For its copy of the model, and of the next one while that is checked.
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: scores
spec:
  selector: {app.kubernetes.io/name: scores}
  ports:
    - {name: https, port: 8080, targetPort: https}
