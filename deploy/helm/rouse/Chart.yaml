apiVersion: v2
name: rouse
description: Scales labelled Services to zero when they are idle, and back for a request
version: 0.1.0
appVersion: 0.1.0
