apiVersion: v2
name: headgate
description: A rate-limit decision service for Envoy, Istio and direct callers
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [rate-limit, envoy, istio, valkey, redis]
