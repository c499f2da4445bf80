# The rights to run gradhive jobs in a namespace:
#   kubectl apply --namespace NAMESPACE -f deploy/user-role.yaml
#   kubectl create rolebinding NAME --namespace NAMESPACE --role gradhive-user --user USER
# They include the master's, since Kubernetes lets nobody grant what they lack.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gradhive-user
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [create, delete, get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [create, delete, get, patch]
  - apiGroups: [""]
    resources: [configmaps, serviceaccounts, services]
    verbs: [create, delete, get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete, get]
